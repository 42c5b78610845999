//! The file, pipe or standard output that reports are written to.

use std::fs::{self, File, OpenOptions, Permissions};
use std::io::{self, ErrorKind, Write};
use std::os::fd::AsFd;
use std::os::unix::fs::{FileTypeExt, OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};

use rustix::event::{PollFd, PollFlags, poll};
use rustix::fs::OFlags;
use rustix::io::Errno;

/// The agent's group can learn as much through its socket.
const MODE: u32 = 0o640;

pub struct Sink {
    /// `None` for standard output.
    path: Option<PathBuf>,
    /// Anything but a regular file stays open, or a pipe's reader would see its end. A regular file
    /// is opened for each line, which follows every kind of rotation and holds no deleted file.
    stream: Option<File>,
    /// The last line was written in part, and that could not be taken back.
    is_torn: bool,
}

impl Sink {
    /// Fails now if the path is wrong. A named pipe may get its reader later.
    pub fn open(path: &Path) -> io::Result<Self> {
        // Under systemd standard output is a socket, which cannot be opened by its name.
        let is_standard = path == "-" || path == "/dev/stdout";
        let path = (!is_standard).then(|| path.to_owned());
        let mut sink = Self { path, stream: None, is_torn: false };
        match sink.take_file() {
            Ok(file) => sink.put_back(file),
            Err(error) if error.kind() == ErrorKind::BrokenPipe => {}
            Err(error) => return Err(error),
        }
        Ok(sink)
    }

    pub fn is_standard_output(&self) -> bool {
        self.path.is_none()
    }

    /// Blocks for as long as the reader does.
    pub fn write_line(&mut self, line: &[u8]) -> io::Result<()> {
        let file = self.take_file()?;
        if self.is_torn {
            write_all(&file, &mut &b"\n"[..])?;
            self.is_torn = false;
        }
        let mut rest = line;
        if let Err(error) = write_all(&file, &mut rest) {
            let written = (line.len() - rest.len()) as u64;
            // Standard output may be shared with others, whose text must stay.
            self.is_torn = written > 0
                && (self.is_standard_output() || remove_last_bytes(&file, written).is_err());
            return Err(error);
        }
        self.put_back(file);
        Ok(())
    }

    fn take_file(&mut self) -> io::Result<File> {
        match (self.stream.take(), &self.path) {
            (Some(stream), _) => Ok(stream),
            (None, Some(path)) => open_to_append(path),
            (None, None) => Ok(io::stdout().as_fd().try_clone_to_owned()?.into()),
        }
    }

    fn put_back(&mut self, file: File) {
        if !file.metadata().is_ok_and(|it| it.is_file()) {
            self.stream = Some(file);
        }
    }
}

fn open_to_append(path: &Path) -> io::Result<File> {
    let mut options = OpenOptions::new();
    // Otherwise opening a named pipe would wait for its reader.
    options.append(true).custom_flags((OFlags::NONBLOCK | OFlags::NOCTTY).bits() as i32).mode(MODE);
    if let Ok(new) = options.clone().create_new(true).open(path) {
        // The service's umask is for the state directory.
        let _ = new.set_permissions(Permissions::from_mode(MODE));
        return Ok(new);
    }
    let is_pipe = || fs::metadata(path).is_ok_and(|it| it.file_type().is_fifo());
    match options.create(true).open(path) {
        Err(error) if Errno::from_io_error(&error) == Some(Errno::NXIO) && is_pipe() => {
            Err(io::Error::new(ErrorKind::BrokenPipe, "the pipe has no reader"))
        }
        outcome => outcome,
    }
}

/// Leaves in `rest` what was not written.
fn write_all(mut file: &File, rest: &mut &[u8]) -> io::Result<()> {
    while !rest.is_empty() {
        match file.write(rest) {
            Ok(0) => return Err(ErrorKind::WriteZero.into()),
            Ok(written) => *rest = &rest[written..],
            Err(error) if error.kind() == ErrorKind::WouldBlock => {
                // The next write meets whatever ended the wait.
                let _ = poll(&mut [PollFd::new(file, PollFlags::OUT)], None);
            }
            Err(error) if error.kind() == ErrorKind::Interrupted => {}
            Err(error) => return Err(error),
        }
    }
    Ok(())
}

fn remove_last_bytes(file: &File, count: u64) -> io::Result<()> {
    file.set_len(file.metadata()?.len().saturating_sub(count))
}

#[cfg(test)]
mod tests {
    use std::io::Read;

    use rustix::fs::{CWD, Mode, mkfifoat};

    use super::*;

    #[test]
    fn a_file_that_is_renamed_truncated_or_deleted_goes_on_at_its_path() {
        let folder = tempfile::tempdir().unwrap();
        let [path, rotated] = ["log", "log.1"].map(|name| folder.path().join(name));
        let read = |path| fs::read_to_string(path).unwrap();
        fs::write(&path, "old\n").unwrap();
        let mut sink = Sink::open(&path).unwrap();
        sink.write_line(b"1\n").unwrap();

        fs::rename(&path, &rotated).unwrap();
        sink.write_line(b"2\n").unwrap();
        assert_eq!([read(&rotated), read(&path)], ["old\n1\n", "2\n"]);
        assert_eq!(path.metadata().unwrap().permissions().mode() & 0o777, MODE);

        File::create(&path).unwrap();
        sink.write_line(b"3\n").unwrap();
        assert_eq!(read(&path), "3\n");

        fs::remove_dir_all(folder.path()).unwrap();
        assert!(sink.write_line(b"4\n").is_err() && Sink::open(&path).is_err());
        fs::create_dir(folder.path()).unwrap();
        sink.write_line(b"5\n").unwrap();
        assert_eq!(read(&path), "5\n");
    }

    #[test]
    fn a_named_pipe_may_get_its_reader_late_and_gets_lines_longer_than_it_holds() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("pipe");
        mkfifoat(CWD, &path, Mode::RWXU).unwrap();
        let mut sink = Sink::open(&path).unwrap();
        assert_eq!(sink.write_line(b"lost\n").unwrap_err().to_string(), "the pipe has no reader");

        let mut reader = OpenOptions::new().read(true).write(true).open(&path).unwrap();
        let (line, mut read) = (vec![b'x'; 2 << 20], vec![0; 2 << 20]);
        std::thread::scope(|scope| {
            scope.spawn(|| sink.write_line(&line).unwrap());
            reader.read_exact(&mut read).unwrap();
        });
        assert!(read == line);
    }
}
