//! Small things that the commands, the daemon and the services all use.

pub mod bearer;
pub mod feed;
pub mod line_queue;
pub mod logging;
pub mod moment;
pub mod path;
pub mod pem;
pub mod token_bucket;
pub mod values;
