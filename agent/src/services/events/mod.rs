//! The flight recorder's events, for the agent's clients and for standalone commands.

mod converter;
mod header;
pub mod inventory;
mod overview;
mod settings;
pub mod subscription;

pub use converter::EventConverter;
pub use header::host_header;
pub use overview::overview;
pub use settings::RecorderSettings;
