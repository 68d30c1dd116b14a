//! Lists a folder, and reads ranges of the tar that it would make.

use std::{
    fs::{self, File, Metadata},
    hash::{DefaultHasher, Hash, Hasher},
    io::{self, Read, Seek, SeekFrom},
    ops::Range,
    os::unix::{
        ffi::OsStrExt,
        fs::{MetadataExt, OpenOptionsExt},
    },
    path::{Path, PathBuf},
};

use modelcache_manifest::{Error, Reason, Result, compile_cache::FOLDER};
use nix::libc::{O_NOFOLLOW, O_NONBLOCK};
use tar::{Builder, EntryType, Header};

use crate::{MAX_DEPTH, MAX_ENTRIES, shown};

const BLOCK_BYTES: u64 = 512;
const END_MARKER_BYTES: u64 = 2 * BLOCK_BYTES;
/// The limit on all paths and links' targets together. It bounds a listing's memory.
const MAX_NAME_BYTES: usize = 32 << 20;

/// A folder as it was at one moment.
pub struct Listing {
    root: PathBuf,
    entries: Vec<Entry>,
    /// Where the last entry ends in the tar.
    end: u64,
    name_bytes: usize,
}

#[derive(Hash)]
struct Entry {
    /// It is relative to the root.
    path: PathBuf,
    kind: Kind,
    mode: u32,
    modified_seconds: i64,
    modified_nanoseconds: i64,
    /// Where its headers start in the tar.
    offset: u64,
}

#[derive(Hash)]
enum Kind {
    Folder,
    File { size: u64 },
    Link { target: PathBuf },
}

fn unreadable(path: &Path, error: &io::Error) -> Error {
    if error.kind() == io::ErrorKind::NotFound {
        return changed(path);
    }
    let message = format!(
        "cannot read {}: {error}; run the server as the user that its container starts with",
        shown(path)
    );
    Error::new(Reason::SourceUnreadable, message)
}

fn changed(path: &Path) -> Error {
    let message = format!("{} has changed meanwhile", shown(path));
    Error::new(Reason::SourceChanged, message)
}

fn too_large() -> Error {
    let message = format!(
        "the folder has more than {MAX_ENTRIES} entries, {MAX_DEPTH} levels or 32 MiB of names; \
         keep other files out of {FOLDER}"
    );
    Error::new(Reason::TooManyFiles, message)
}

impl Kind {
    /// It is `None` for a socket, a pipe or a device, which would mean nothing to another pod.
    fn of(path: &Path, found: &Metadata) -> io::Result<Option<Self>> {
        Ok(if found.is_dir() {
            Some(Self::Folder)
        } else if found.is_file() {
            Some(Self::File { size: found.len() })
        } else if found.is_symlink() {
            let target = fs::read_link(path)?;
            Some(Self::Link { target })
        } else {
            None
        })
    }
}

impl Entry {
    fn size(&self) -> u64 {
        match self.kind {
            Kind::File { size } => size,
            _ => 0,
        }
    }

    fn link_target(&self) -> Option<&[u8]> {
        match &self.kind {
            Kind::Link { target } => Some(target.as_os_str().as_bytes()),
            _ => None,
        }
    }

    fn headers(&self) -> Vec<u8> {
        let seconds = self.modified_seconds.max(0).unsigned_abs();
        let modified = format!("{seconds}.{:09}", self.modified_nanoseconds);
        let mut records = vec![
            ("path", self.path.as_os_str().as_bytes()),
            ("mtime", modified.as_bytes()),
        ];
        records.extend(self.link_target().map(|target| ("linkpath", target)));

        let mut header = Header::new_ustar();
        header.set_entry_type(match self.kind {
            Kind::Folder => EntryType::Directory,
            Kind::File { .. } => EntryType::Regular,
            Kind::Link { .. } => EntryType::Symlink,
        });
        header.set_size(self.size());
        header.set_mode(self.mode & 0o777);
        header.set_cksum();

        let mut builder = Builder::new(Vec::new());
        builder
            .append_pax_extensions(records)
            .expect("writing to a Vec cannot fail");
        [builder.get_ref(), &header.as_bytes()[..]].concat()
    }

    fn length_in_tar(&self) -> u64 {
        let padded_size = self.size().next_multiple_of(BLOCK_BYTES);
        padded_size.saturating_add(self.headers().len() as u64)
    }
}

impl Listing {
    /// No link is followed.
    pub fn of(root: &Path) -> Result<Self> {
        let mut listing = Self {
            root: root.into(),
            entries: Vec::new(),
            end: 0,
            name_bytes: 0,
        };
        listing.add_folder(Path::new(""))?;
        Ok(listing)
    }

    fn add_folder(&mut self, folder: &Path) -> Result<()> {
        let on_disk = self.root.join(folder);
        let list = || {
            let entries = fs::read_dir(&on_disk)?.take(MAX_ENTRIES + 1);
            entries.map(|entry| Ok(entry?.file_name())).collect()
        };
        let names: io::Result<Vec<_>> = list();
        let mut names = names.map_err(|error| unreadable(&on_disk, &error))?;
        names.sort();
        names
            .iter()
            .try_for_each(|name| self.add(folder.join(name)))
    }

    fn add(&mut self, path: PathBuf) -> Result<()> {
        let on_disk = self.root.join(&path);
        let cannot_read = |error| unreadable(&on_disk, &error);
        let found = on_disk.symlink_metadata().map_err(cannot_read)?;
        let Some(kind) = Kind::of(&on_disk, &found).map_err(cannot_read)? else {
            return Ok(());
        };
        let entry = Entry {
            path: path.clone(),
            kind,
            mode: found.mode(),
            modified_seconds: found.mtime(),
            modified_nanoseconds: found.mtime_nsec(),
            offset: self.end,
        };

        self.name_bytes += path.as_os_str().len() + entry.link_target().map_or(0, <[u8]>::len);
        if self.entries.len() == MAX_ENTRIES
            || self.name_bytes > MAX_NAME_BYTES
            || path.components().count() > MAX_DEPTH
        {
            return Err(too_large());
        }
        self.end = self.end.saturating_add(entry.length_in_tar());
        self.entries.push(entry);

        if found.is_dir() {
            self.add_folder(&path)?;
        }
        Ok(())
    }

    /// Whether any file has content. Engines make folders and lock files before they compile.
    pub fn has_content(&self) -> bool {
        self.entries.iter().any(|entry| entry.size() > 0)
    }

    pub fn tar_bytes(&self) -> u64 {
        self.end.saturating_add(END_MARKER_BYTES)
    }

    /// It changes with any name, size, mode or date.
    pub fn fingerprint(&self) -> u64 {
        let mut hasher = DefaultHasher::new();
        self.entries.hash(&mut hasher);
        hasher.finish()
    }

    /// Reads a range of the tar into memory. It is cut off at the tar's end.
    pub fn read(&self, range: Range<u64>) -> Result<Vec<u8>> {
        let end = range.end.min(self.tar_bytes());
        // Padding and the end marker are zeros, so only headers and content are filled in.
        let mut window = Window {
            bytes: vec![0; end.saturating_sub(range.start) as usize],
            offset: range.start,
        };

        let after_first = self
            .entries
            .partition_point(|entry| entry.offset <= range.start);
        let entries = self.entries[after_first.saturating_sub(1)..].iter();
        for entry in entries.take_while(|entry| entry.offset < end) {
            let headers = entry.headers();
            let length = headers.len() as u64;
            if let Some((skipped, part)) = window.overlap(entry.offset, length) {
                part.copy_from_slice(&headers[skipped as usize..][..part.len()]);
            }
            if let Some((skipped, part)) = window.overlap(entry.offset + length, entry.size()) {
                self.read_content(entry, skipped, part)?;
            }
        }
        Ok(window.bytes)
    }

    fn read_content(&self, entry: &Entry, start: u64, buffer: &mut [u8]) -> Result<()> {
        let path = self.root.join(&entry.path);
        let mut read = || {
            // The flags are for a link or a pipe that has taken the file's name.
            let mut file = File::options()
                .read(true)
                .custom_flags(O_NOFOLLOW | O_NONBLOCK)
                .open(&path)?;
            file.seek(SeekFrom::Start(start))?;
            file.read_exact(buffer)
        };
        read().map_err(|error| match error.kind() {
            io::ErrorKind::UnexpectedEof => changed(&path),
            _ => unreadable(&path, &error),
        })
    }
}

/// A range of the tar, in memory.
struct Window {
    bytes: Vec<u8>,
    offset: u64,
}

impl Window {
    /// Returns the bytes that stand for another range of the tar, and how much of that range comes
    /// before them.
    fn overlap(&mut self, offset: u64, length: u64) -> Option<(u64, &mut [u8])> {
        let start = offset.max(self.offset);
        let end = (offset + length).min(self.offset + self.bytes.len() as u64);
        if start >= end {
            return None;
        }
        let inside = (start - self.offset) as usize..(end - self.offset) as usize;
        Some((start - offset, &mut self.bytes[inside]))
    }
}
