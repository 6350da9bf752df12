//! Standard input and output over WASI, which `std` does not reach on this target.

use witgate_limits::{Limit, Limits};

use crate::{
    Result,
    bindings::wasi::{
        cli::{stderr::get_stderr, stdin::get_stdin, stdout::get_stdout},
        io::streams::{OutputStream, StreamError},
    },
};

/// The most that WASI takes in one blocking write.
const LARGEST_WRITE: usize = 4096;
const LARGEST_READ: u64 = 1 << 20;

pub(crate) fn read(limits: &Limits) -> Result<Vec<u8>> {
    let (stdin, mut bytes) = (get_stdin(), Vec::new());
    while bytes.len() <= limits.file_size.0 {
        match stdin.blocking_read(LARGEST_READ) {
            Ok(more) => bytes.extend(more),
            Err(StreamError::Closed) => return Ok(bytes),
            Err(StreamError::LastOperationFailed(_)) => return Err("cannot read standard input".to_owned()),
        }
    }
    Err(format!("<stdin>: {}", limits.breach(Limit::FileSize)))
}

/// A reader that leaves early, such as `head`, is no failure.
pub(crate) fn print(text: &str) -> Result<()> {
    match write(&get_stdout(), text) {
        Ok(()) | Err(StreamError::Closed) => Ok(()),
        Err(StreamError::LastOperationFailed(_)) => Err("cannot write to standard output".to_owned()),
    }
}

/// Writes `level: message` to standard error.
pub(crate) fn report(level: &str, message: &str) {
    let lines: Vec<_> = message.lines().map(plain).collect();
    // There is nowhere else to report to.
    write(&get_stderr(), &format!("{level}: {}\n", lines.join("\n"))).ok();
}

/// One line that cannot steer a terminal.
pub(crate) fn plain(text: &str) -> String {
    text.chars().map(|c| if c.is_control() { c.escape_default().to_string() } else { c.to_string() }).collect()
}

fn write(stream: &OutputStream, text: &str) -> Result<(), StreamError> {
    text.as_bytes().chunks(LARGEST_WRITE).try_for_each(|chunk| stream.blocking_write_and_flush(chunk))
}
