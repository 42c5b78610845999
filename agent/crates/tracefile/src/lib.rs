//! Hardware trace, its sideband and its images, from files.
//!
//! Whatever the protocol and the container, the result is an [`Input`] for
//! [`runlag_decode::decode`]. The trace stays in its file until it is decoded, and an image is
//! opened when the trace first reaches it.

mod coresight;
mod error;
mod images;
mod input;
mod intel;
mod open;
mod raw;
mod recording;
mod sideband;
mod storage;

pub use self::error::Error;
pub use self::images::{FileImage, Images, place};
pub use self::input::{Input, Options};
pub use self::intel::parse_filters;
pub use self::open::{from_bytes, open};
pub use self::raw::{RawImage, open_raw_pt};
pub use self::sideband::SidebandQueue;
