//! Reads the entries of a tar, a zip or a single compressed file. Every call blocks.
//!
//! An archive is untrusted input, so there are limits on the bytes that it unpacks to and on the
//! memory that its headers take.

use std::{
    cell::Cell,
    fs::File,
    io::{self, BufRead, BufReader, Read, Seek, SeekFrom},
};

use modelcache_manifest::{Error, Result, human};
use tar::EntryType;
use tokio_util::sync::CancellationToken;

use super::compression::{decompressed, is_padding_after_stream};

/// The limit on one tar entry's headers, since a long name is read into memory.
const MAX_HEADER_BYTES: u64 = 1 << 20;
/// The limit on a zip's central directory, since all of it is read into memory.
const MAX_DIRECTORY_BYTES: u64 = 32 << 20;
const TAR_BLOCK_BYTES: u64 = 512;
const MAX_LINK_BYTES: u64 = 4096;

pub struct Entry<'a> {
    pub name: Vec<u8>,
    pub kind: Kind,
    pub content: &'a mut dyn Read,
}

pub enum Kind {
    /// `size` is `None` if the format does not state it.
    File {
        size: Option<u64>,
    },
    Folder,
    Symlink {
        target: Vec<u8>,
    },
    HardLink {
        target: Vec<u8>,
    },
    /// Any other entry, with a description for messages.
    Unsupported(&'static str),
}

pub struct Reader<'a> {
    /// The most bytes that the archive may unpack to.
    pub limit: u64,
    /// Whether a tar's end marker and its compression's checksum must be valid. Set it if no digest
    /// proves that the archive is complete, and no container runtime defines where it ends.
    pub checks_end: bool,
    pub stop: &'a CancellationToken,
    /// Describes a failure to read the archive.
    pub read_error: &'a dyn Fn(io::Error) -> Error,
}

/// The function that is called for each entry.
type Visit<'a> = &'a mut dyn FnMut(Entry) -> Result<()>;

/// How many bytes may still be read.
#[derive(Clone, Copy)]
struct Allowance {
    bytes: u64,
    /// The error message for reading more.
    message: &'static str,
}

impl Allowance {
    const TAR_HEADER: Self = Self {
        bytes: MAX_HEADER_BYTES,
        message: "a header is too long",
    };
    const ZIP_DIRECTORY: Self = Self {
        bytes: MAX_DIRECTORY_BYTES,
        message: "its directory is missing, or larger than 32 MiB",
    };

    fn for_content(bytes: u64) -> Self {
        Self {
            bytes,
            message: "it unpacks to more than the limit for its size",
        }
    }
}

/// A reader that fails once its allowance is spent, or once `stop` is cancelled. The allowance is
/// in a `Cell`, so that it can be changed while the tar or zip parser owns the reader.
struct Metered<'a, R> {
    inner: R,
    allowance: &'a Cell<Allowance>,
    stop: &'a CancellationToken,
}

impl<R: Read> Read for Metered<'_, R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.inner.read(buffer)?;

        let mut allowance = self.allowance.get();
        if count as u64 > allowance.bytes || self.stop.is_cancelled() {
            return Err(io::Error::other(allowance.message));
        }
        allowance.bytes -= count as u64;
        self.allowance.set(allowance);
        Ok(count)
    }
}

impl<R: Seek> Seek for Metered<'_, R> {
    fn seek(&mut self, to: SeekFrom) -> io::Result<u64> {
        self.inner.seek(to)
    }
}

fn buffered(file: File) -> BufReader<File> {
    BufReader::with_capacity(256 << 10, file)
}

impl Reader<'_> {
    /// Visits a single compressed file, as one entry that is called `name`.
    pub fn read_compressed_file(&self, file: File, name: &str, visit: Visit) -> Result<()> {
        let allowance = Cell::new(Allowance::for_content(self.limit));
        let content = decompressed(buffered(file)).map_err(self.read_error)?;
        let mut content = self.metered(content, &allowance);
        visit(Entry {
            name: name.into(),
            kind: Kind::File { size: None },
            content: &mut content,
        })
    }

    /// Visits each entry of a zip, or of a tar that may be compressed.
    pub fn read_archive(&self, file: File, visit: Visit) -> Result<()> {
        let mut file = buffered(file);
        let start = file.fill_buf().map_err(self.read_error)?;
        let is_zip = matches!(start, [b'P', b'K', 3, 4, ..] | [b'P', b'K', 5, 6, ..]);
        if is_zip {
            return self.read_zip(file, visit);
        }

        let content = decompressed(file).map_err(self.read_error)?;
        self.read_tar(content, visit)
    }

    fn read_tar(&self, content: Box<dyn Read>, visit: Visit) -> Result<()> {
        let allowance = Cell::new(Allowance::TAR_HEADER);
        let mut archive = tar::Archive::new(self.metered(content, &allowance));

        for entry in archive.entries().map_err(self.read_error)? {
            let mut entry = entry.map_err(self.read_error)?;
            let size = entry.size();
            self.check_size(entry.raw_file_position().saturating_add(size))?;

            allowance.set(Allowance::for_content(
                size.saturating_add(MAX_HEADER_BYTES),
            ));
            if let Some(TarHeader { name, kind }) =
                tar_header(&mut entry).map_err(self.read_error)?
            {
                visit(Entry {
                    name,
                    kind,
                    content: &mut entry,
                })?;
            }
            // Unread content is skipped here, so that it does not count against the next header.
            io::copy(&mut entry, &mut io::sink()).map_err(self.read_error)?;
            allowance.set(Allowance::TAR_HEADER);
        }
        if !self.checks_end {
            return Ok(());
        }

        // The bytes since the last entry are its padding, and the end marker if there is one.
        let bytes_since_last_entry = MAX_HEADER_BYTES - allowance.get().bytes;
        let has_end_marker = bytes_since_last_entry >= TAR_BLOCK_BYTES;
        allowance.set(Allowance::for_content(self.limit));
        check_tar_end(archive.into_inner(), has_end_marker).map_err(self.read_error)
    }

    fn read_zip(&self, file: BufReader<File>, visit: Visit) -> Result<()> {
        let zip_error = |error: zip::result::ZipError| (self.read_error)(error.into());
        let allowance = Cell::new(Allowance::ZIP_DIRECTORY);
        let mut archive =
            zip::ZipArchive::new(self.metered(file, &allowance)).map_err(zip_error)?;

        // The compressed bytes that are read have a limit too, since a zip's entries may overlap.
        allowance.set(Allowance::for_content(self.limit));
        let mut unpacked_bytes = 0_u64;
        for index in 0..archive.len() {
            let entry = archive.by_index(index).map_err(zip_error)?;
            let size = entry.size();
            unpacked_bytes = unpacked_bytes.saturating_add(size);
            self.check_size(unpacked_bytes)?;

            // UTF-8 is tried first, because many tools write it without marking it.
            let name = match str::from_utf8(entry.name_raw()) {
                Ok(name) => name.to_owned(),
                Err(_) => entry.name().map_err(zip_error)?.to_string(),
            };
            // PowerShell separates folders with backslashes.
            let name = name.replace('\\', "/");
            let is_symlink = entry.is_symlink();

            // One extra byte is allowed, because the read that finds the end checks the CRC.
            let mut content = entry.take(size + 1);
            let kind = if name.ends_with('/') {
                Kind::Folder
            } else if is_symlink {
                let mut target = Vec::new();
                content
                    .by_ref()
                    .take(MAX_LINK_BYTES)
                    .read_to_end(&mut target)
                    .map_err(self.read_error)?;
                Kind::Symlink { target }
            } else {
                Kind::File { size: Some(size) }
            };
            visit(Entry {
                name: name.into(),
                kind,
                content: &mut content,
            })?;
        }
        Ok(())
    }

    fn metered<'a, R>(&'a self, inner: R, allowance: &'a Cell<Allowance>) -> Metered<'a, R> {
        Metered {
            inner,
            allowance,
            stop: self.stop,
        }
    }

    fn check_size(&self, unpacked_bytes: u64) -> Result<()> {
        if unpacked_bytes <= self.limit {
            return Ok(());
        }
        let message = format!(
            "it unpacks to more than {}, which is the limit for its size",
            human(self.limit)
        );
        Err((self.read_error)(io::Error::other(message)))
    }
}

/// Checks that a tar is complete, and that only zeros follow its last entry. It reads to the very
/// end, since the compression's checksum comes last.
fn check_tar_end(mut rest: impl Read, has_end_marker: bool) -> io::Result<()> {
    let mut buffer = vec![0; 64 << 10];
    loop {
        match rest.read(&mut buffer) {
            Ok(0) => break,
            Ok(count) if buffer[..count].iter().all(|byte| *byte == 0) => {}
            Ok(_) => return Err(io::Error::other("more data follows its end")),
            Err(error) if is_padding_after_stream(&error) => break,
            Err(error) => return Err(error),
        }
    }

    if !has_end_marker {
        return Err(io::Error::other("it is cut off"));
    }
    Ok(())
}

struct TarHeader {
    name: Vec<u8>,
    kind: Kind,
}

/// Reads a tar entry's name and kind. Returns `None` for a global header, which describes no file.
fn tar_header(entry: &mut tar::Entry<impl Read>) -> io::Result<Option<TarHeader>> {
    let entry_type = entry.header().entry_type();
    if entry_type == EntryType::XGlobalHeader {
        return Ok(None);
    }

    // In the PAX format, extensions mark a sparse file and hold its real name.
    let mut name = entry.path_bytes().into_owned();
    let mut is_sparse = entry_type == EntryType::GNUSparse;
    if let Some(extensions) = entry.pax_extensions()? {
        for extension in extensions.flatten() {
            let key = extension.key_bytes();
            if key.starts_with(b"GNU.sparse.") {
                is_sparse = true;
            }
            if key == b"GNU.sparse.name" {
                name = extension.value_bytes().into();
            }
        }
    }

    let target = entry.link_name_bytes().unwrap_or_default().into_owned();
    let kind = if is_sparse {
        Kind::Unsupported("a sparse file")
    } else if target.len() as u64 > MAX_LINK_BYTES {
        Kind::Unsupported("a link whose target is too long")
    } else {
        match entry_type {
            EntryType::Directory => Kind::Folder,
            EntryType::Regular | EntryType::Continuous => Kind::File {
                size: Some(entry.size()),
            },
            EntryType::Symlink => Kind::Symlink { target },
            EntryType::Link => Kind::HardLink { target },
            _ => Kind::Unsupported("a device or a pipe"),
        }
    };
    Ok(Some(TarHeader { name, kind }))
}
