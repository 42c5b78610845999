//! Exit statuses: 0 success, 1 failure, 2 wrong usage.

use std::io;
use std::process::ExitCode;

use crate::support::logging;

/// A mistake in the command line that clap cannot see.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct Usage(pub String);

/// Prints a command's error, if any, and gives its exit status.
pub fn report(outcome: anyhow::Result<()>) -> ExitCode {
    let Err(error) = outcome else {
        return ExitCode::SUCCESS;
    };
    if error.chain().any(is_closed_pipe) {
        return ExitCode::SUCCESS;
    }
    logging::write(format_args!("{error:#}"));
    ExitCode::from(if error.is::<Usage>() { 2 } else { 1 })
}

fn is_closed_pipe(cause: &(dyn std::error::Error + 'static)) -> bool {
    cause.downcast_ref::<io::Error>().is_some_and(|error| error.kind() == io::ErrorKind::BrokenPipe)
}
