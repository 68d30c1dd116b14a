//! Reads the entries of a tar or a zip, within bounds. It blocks.

use std::{
    cell::Cell,
    fs::File,
    io::{self, BufRead, BufReader, Read, Seek, SeekFrom},
};

use modelcache_manifest::{Error, Result, human};
use tar::EntryType;
use tokio_util::sync::CancellationToken;

/// A long name is read into memory.
const MAX_HEADER_BYTES: u64 = 1 << 20;
/// So is a zip's whole directory.
const MAX_DIRECTORY_BYTES: u64 = 32 << 20;
const TAR_BLOCK_BYTES: u64 = 512;
const MAX_LINK_BYTES: u64 = 4096;
/// Twice what `xz -9` needs.
const MAX_XZ_MEMORY_KIB: u32 = 130 << 10;

pub struct Entry<'a> {
    pub name: Vec<u8>,
    pub kind: Kind,
    pub content: &'a mut dyn Read,
}

pub enum Kind {
    /// With its size, if that is stated.
    File(Option<u64>),
    Folder,
    Symlink(Vec<u8>),
    HardLink(Vec<u8>),
    /// With what it is.
    Other(&'static str),
}

pub struct Reader<'a> {
    /// The most bytes that the archive may unpack to.
    pub limit: u64,
    /// No digest vouches for the archive, and no runtime defines its end. So its own end and checksum must hold.
    pub checks_end: bool,
    pub stop: &'a CancellationToken,
    pub damaged: &'a dyn Fn(io::Error) -> Error,
}

type Visit<'a> = &'a mut dyn FnMut(Entry) -> Result<()>;

/// How many bytes may still be read, and what is wrong if more are.
#[derive(Clone, Copy)]
struct Allowance {
    bytes: u64,
    flaw: &'static str,
}

const FOR_HEADER: Allowance = Allowance { bytes: MAX_HEADER_BYTES, flaw: "a header is too long" };
const TOO_LARGE: &str = "it unpacks to more than the limit for its size";

struct Metered<'a, R> {
    inner: R,
    allowance: &'a Cell<Allowance>,
    stop: &'a CancellationToken,
}

impl<R: Read> Read for Metered<'_, R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.inner.read(buffer)?;
        let Allowance { bytes, flaw } = self.allowance.get();
        let bytes = bytes.checked_sub(count as u64).filter(|_| !self.stop.is_cancelled());
        self.allowance.set(Allowance { bytes: bytes.ok_or_else(|| io::Error::other(flaw))?, flaw });
        Ok(count)
    }
}

impl<R: Seek> Seek for Metered<'_, R> {
    fn seek(&mut self, to: SeekFrom) -> io::Result<u64> {
        self.inner.seek(to)
    }
}

/// By its first bytes, since tools do not all label their layers rightly.
fn decompressed(mut file: BufReader<File>) -> io::Result<Box<dyn Read>> {
    Ok(match file.fill_buf()? {
        [0x1f, 0x8b, ..] => Box::new(flate2::bufread::MultiGzDecoder::new(file)),
        [0x28, 0xb5, 0x2f, 0xfd, ..] => Box::new(zstd::Decoder::with_buffer(file)?),
        [0xfd, b'7', b'z', b'X', b'Z', 0, ..] => {
            Box::new(lzma_rust2::XzReader::new_mem_limit(file, true, MAX_XZ_MEMORY_KIB))
        }
        [b'B', b'Z', b'h', _, b'1', b'A', b'Y', b'&', ..] => Box::new(bzip2::bufread::MultiBzDecoder::new(file)),
        _ => Box::new(file),
    })
}

fn buffered(file: File) -> BufReader<File> {
    BufReader::with_capacity(256 << 10, file)
}

impl Reader<'_> {
    fn metered<'a, R>(&'a self, inner: R, allowance: &'a Cell<Allowance>) -> Metered<'a, R> {
        Metered { inner, allowance, stop: self.stop }
    }

    fn check_size(&self, unpacked_bytes: u64) -> io::Result<()> {
        if unpacked_bytes <= self.limit {
            return Ok(());
        }
        Err(io::Error::other(format!("it unpacks to more than {}, which is the limit for its size", human(self.limit))))
    }

    /// For one compressed file that has this name.
    pub fn file(&self, file: File, name: &str, visit: Visit) -> Result<()> {
        let allowance = Cell::new(Allowance { bytes: self.limit, flaw: TOO_LARGE });
        let content = &mut self.metered(decompressed(buffered(file)).map_err(self.damaged)?, &allowance);
        visit(Entry { name: name.into(), kind: Kind::File(None), content })
    }

    pub fn archive(&self, file: File, visit: Visit) -> Result<()> {
        let mut file = buffered(file);
        match file.fill_buf().map_err(self.damaged)? {
            [b'P', b'K', 3, 4, ..] | [b'P', b'K', 5, 6, ..] => self.zip(file, visit),
            _ => self.tar(decompressed(file).map_err(self.damaged)?, visit),
        }
    }

    fn tar(&self, content: Box<dyn Read>, visit: Visit) -> Result<()> {
        let allowance = Cell::new(FOR_HEADER);
        let mut archive = tar::Archive::new(self.metered(content, &allowance));
        for entry in archive.entries().map_err(self.damaged)? {
            let mut entry = entry.map_err(self.damaged)?;
            self.check_size(entry.raw_file_position().saturating_add(entry.size())).map_err(self.damaged)?;
            allowance.set(Allowance { bytes: entry.size().saturating_add(MAX_HEADER_BYTES), flaw: TOO_LARGE });
            if let Some((name, kind)) = describe(&mut entry).map_err(self.damaged)? {
                visit(Entry { name, kind, content: &mut entry })?;
            }
            io::copy(&mut entry, &mut io::sink()).map_err(self.damaged)?;
            allowance.set(FOR_HEADER);
        }
        if !self.checks_end {
            return Ok(());
        }
        // What was read since the last entry is its padding, and the end marker if there is one.
        let has_end_marker = MAX_HEADER_BYTES - allowance.get().bytes >= TAR_BLOCK_BYTES;
        allowance.set(Allowance { bytes: self.limit, flaw: TOO_LARGE });
        check_end(archive.into_inner(), has_end_marker).map_err(self.damaged)
    }

    fn zip(&self, file: BufReader<File>, visit: Visit) -> Result<()> {
        let damaged = |error: zip::result::ZipError| (self.damaged)(error.into());
        let allowance = Cell::new(Allowance {
            bytes: MAX_DIRECTORY_BYTES,
            flaw: "its directory is missing, or larger than 32 MiB",
        });
        let mut archive = zip::ZipArchive::new(self.metered(file, &allowance)).map_err(damaged)?;
        // Entries may overlap, so what is read has a limit too.
        allowance.set(Allowance { bytes: self.limit, flaw: TOO_LARGE });
        let mut unpacked_bytes = 0_u64;
        for index in 0..archive.len() {
            let entry = archive.by_index(index).map_err(damaged)?;
            let size = entry.size();
            unpacked_bytes = unpacked_bytes.saturating_add(size);
            self.check_size(unpacked_bytes).map_err(self.damaged)?;
            // Many tools write UTF-8 without marking it, and PowerShell writes backslashes.
            let name = str::from_utf8(entry.name_raw()).map_or_else(|_| entry.name(), |name| Ok(name.into()));
            let name = name.map_err(damaged)?.replace('\\', "/");
            let is_symlink = entry.is_symlink();
            // The CRC is checked by the read that finds the end.
            let mut content = entry.take(size + 1);
            let kind = if name.ends_with('/') {
                Kind::Folder
            } else if is_symlink {
                let mut target = Vec::new();
                content.by_ref().take(MAX_LINK_BYTES).read_to_end(&mut target).map_err(self.damaged)?;
                Kind::Symlink(target)
            } else {
                Kind::File(Some(size))
            };
            visit(Entry { name: name.into(), kind, content: &mut content })?;
        }
        Ok(())
    }
}

/// Reads what follows a tar's last entry, since the compression's checksum comes last.
fn check_end(mut rest: impl Read, has_end_marker: bool) -> io::Result<()> {
    let mut buffer = vec![0; 64 << 10];
    loop {
        match rest.read(&mut buffer) {
            Ok(0) => break,
            Ok(count) if buffer[..count].iter().all(|byte| *byte == 0) => {}
            Ok(_) => return Err(io::Error::other("more data follows its end")),
            // A whole gzip or bzip2 stream may be followed by padding, which is no further stream's header.
            Err(error) if ["invalid gzip header", "header missing"].iter().any(|it| error.to_string().contains(it)) => {
                break;
            }
            Err(error) => return Err(error),
        }
    }
    if has_end_marker { Ok(()) } else { Err(io::Error::other("it is cut off")) }
}

/// `None` for a header that is no entry.
fn describe(entry: &mut tar::Entry<impl Read>) -> io::Result<Option<(Vec<u8>, Kind)>> {
    let entry_type = entry.header().entry_type();
    if entry_type == EntryType::XGlobalHeader {
        return Ok(None);
    }
    let mut name = entry.path_bytes().into_owned();
    let mut is_sparse = entry_type == EntryType::GNUSparse;
    for extension in entry.pax_extensions()?.into_iter().flatten().flatten() {
        is_sparse |= extension.key_bytes().starts_with(b"GNU.sparse.");
        if extension.key_bytes() == b"GNU.sparse.name" {
            name = extension.value_bytes().into();
        }
    }
    let target = entry.link_name_bytes().unwrap_or_default().into_owned();
    let kind = match entry_type {
        _ if is_sparse => Kind::Other("a sparse file"),
        _ if target.len() as u64 > MAX_LINK_BYTES => Kind::Other("a link whose target is too long"),
        EntryType::Directory => Kind::Folder,
        EntryType::Regular | EntryType::Continuous => Kind::File(Some(entry.size())),
        EntryType::Symlink => Kind::Symlink(target),
        EntryType::Link => Kind::HardLink(target),
        _ => Kind::Other("a device or a pipe"),
    };
    Ok(Some((name, kind)))
}
