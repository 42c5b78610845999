//! How answers are written, for the commands, the API and the reports alike.

pub mod blame;
pub mod incident;
pub mod parameters;
