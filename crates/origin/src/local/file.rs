//! Reads a file on this machine, or a part of one, and notices if it changes.

use std::{
    fs::{File, Metadata},
    io::{self, Read, Seek, SeekFrom},
    ops::Range,
    os::unix::fs::{MetadataExt, OpenOptionsExt},
    path::{Path, PathBuf},
    sync::Arc,
};

use bytes::Bytes;
use modelcache_manifest::{Error, Reason, Result, quoted};

use crate::Body;

const CHUNK_BYTES: u64 = 512 << 10;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct LocalFile {
    path: PathBuf,
    /// The bytes of the file on disk that this stands for.
    part: Range<u64>,
    version: Version,
}

/// What changes with any write to a file, and when another takes its name.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
struct Version {
    inode: u64,
    size: u64,
    modified: (i64, i64),
}

impl Version {
    fn of(found: &Metadata) -> Self {
        Self {
            inode: found.ino(),
            size: found.len(),
            modified: (found.mtime(), found.mtime_nsec()),
        }
    }
}

pub(super) fn shown(path: &Path) -> String {
    quoted(&path.to_string_lossy())
}

pub(super) fn unreadable(path: &Path, error: io::Error) -> Error {
    let (reason, remedy) = match error.kind() {
        io::ErrorKind::NotFound => (Reason::SourceNotFound, "check the path".into()),
        io::ErrorKind::PermissionDenied => (
            Reason::SourceUnreadable,
            format!("let user {} read it", nix::unistd::geteuid()),
        ),
        _ => (
            Reason::SourceUnreadable,
            "check the path and its disk".into(),
        ),
    };
    Error::new(
        reason,
        format!("cannot read {}: {error}; {remedy}", shown(path)),
    )
}

pub(super) fn changed(path: &Path) -> Error {
    let message = format!(
        "{} has changed meanwhile, so nothing was published; try again once nothing writes to it",
        shown(path)
    );
    Error::new(Reason::SourceChanged, message)
}

impl LocalFile {
    /// Fails unless the path leads to a regular file.
    pub fn at(path: &Path) -> Result<Self> {
        let found = path.metadata().map_err(|error| unreadable(path, error))?;
        if !found.is_file() {
            let message = format!(
                "{} is no regular file, but a pipe, a socket, a device or a folder; remove or \
                 exclude it",
                shown(path)
            );
            return Err(Error::new(Reason::UnsafePath, message));
        }

        Ok(Self {
            path: path.into(),
            part: 0..found.len(),
            version: Version::of(&found),
        })
    }

    /// Returns `None` if the part reaches beyond the file's end.
    pub(super) fn part(&self, start: u64, size: u64) -> Option<Self> {
        let end = start
            .checked_add(size)
            .filter(|end| *end <= self.version.size)?;
        Some(Self {
            part: start..end,
            ..self.clone()
        })
    }

    pub fn size(&self) -> u64 {
        self.part.end - self.part.start
    }

    /// Opens a range, which is cut off at the file's end.
    pub fn reader(&self, range: Range<u64>) -> Result<Reader> {
        let end = range.end.min(self.size());
        let start = range.start.min(end);
        // The flag keeps the call from waiting, if a pipe has taken the file's name.
        let opening = File::options()
            .read(true)
            .custom_flags(nix::libc::O_NONBLOCK)
            .open(&self.path);
        let mut file = opening.map_err(|error| match error.kind() {
            io::ErrorKind::NotFound => changed(&self.path),
            _ => unreadable(&self.path, error),
        })?;
        self.check_unchanged(&file)?;

        file.seek(SeekFrom::Start(self.part.start + start))
            .map_err(|error| unreadable(&self.path, error))?;
        Ok(Reader {
            source: self.clone(),
            content: file.take(end - start),
        })
    }

    fn check_unchanged(&self, file: &File) -> Result<()> {
        let found = file
            .metadata()
            .map_err(|error| unreadable(&self.path, error))?;
        if Version::of(&found) == self.version {
            Ok(())
        } else {
            Err(changed(&self.path))
        }
    }

    pub(super) fn read_all(&self) -> Result<Vec<u8>> {
        let mut content = Vec::new();
        self.reader(0..self.size())?
            .fill(&mut content, self.size())?;
        Ok(content)
    }

    /// Streams a range. Each read runs on a thread that may block.
    pub fn body(self: &Arc<Self>, range: Range<u64>) -> Body {
        let file = self.clone();
        let next = move |reader: Option<Reader>| {
            let (file, range) = (file.clone(), range.clone());
            let read = move || {
                let mut reader = reader.map_or_else(|| file.reader(range), Ok)?;
                Ok(reader.next_chunk()?.map(|chunk| (chunk, Some(reader))))
            };
            async {
                tokio::task::spawn_blocking(read)
                    .await
                    .map_err(|_| Error::stopped())?
            }
        };
        Body::streamed(futures::stream::try_unfold(None, next))
    }
}

pub struct Reader {
    source: LocalFile,
    content: io::Take<File>,
}

impl Reader {
    /// Replaces the buffer's content with the next `most` bytes, or with all that are left.
    pub fn fill(&mut self, buffer: &mut Vec<u8>, most: u64) -> Result<()> {
        let length = most.min(self.content.limit());
        buffer.clear();
        buffer.reserve_exact(length as usize);
        let read = self.content.by_ref().take(length).read_to_end(buffer);
        self.finish_read(length, read.map(|bytes| bytes as u64))
    }

    pub fn next_chunk(&mut self) -> Result<Option<Bytes>> {
        let mut chunk = Vec::new();
        self.fill(&mut chunk, CHUNK_BYTES)?;
        Ok((!chunk.is_empty()).then(|| chunk.into()))
    }

    /// Copies up to `most` bytes within the kernel. An error may be the writer's.
    pub(super) fn copy_to(&mut self, writer: &mut File, most: u64) -> io::Result<u64> {
        io::copy(&mut self.content.by_ref().take(most), writer)
    }

    fn finish_read(&self, wanted: u64, read: io::Result<u64>) -> Result<()> {
        let path = &self.source.path;
        if read.map_err(|error| unreadable(path, error))? < wanted {
            return Err(changed(path));
        }

        self.source.check_unchanged(self.content.get_ref())
    }
}
