//! The flight recorder's events, for the agent's clients and for standalone commands.

mod converter;
mod header;
pub mod inventory;
mod overview;
mod settings;
pub mod subscription;

pub use self::converter::EventConverter;
pub use self::header::host_header;
pub use self::overview::overview;
pub use self::settings::RecorderSettings;
