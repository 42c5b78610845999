//! The requests and replies of the agent's socket, the selectors in them, and the client.

pub mod blame;
pub mod client;
mod connection;
pub mod hardware_trace;
mod incident_filter;
pub mod overview;
pub mod protocol;
pub mod query;
mod selection;
mod unmatched;

pub use client::{DEFAULT_SOCKET, Error};
pub use connection::{Connection, NoAnswer};
pub use incident_filter::IncidentFilter;
pub use selection::Selection;
pub use unmatched::Unmatched;
