//! Unpacks an untrusted tar into an empty folder.
//!
//! An entry is created only in a folder that this code has made, and never in place of another. So
//! nothing is written through a link, wherever that points.

use std::{
    ffi::OsStr,
    fs::{self, File, Permissions},
    io::{self, ErrorKind, Read, Write},
    os::unix::{
        ffi::OsStrExt,
        fs::{PermissionsExt, symlink},
    },
    path::{Component, Path, PathBuf},
    time::{Duration, SystemTime},
};

use modelcache_manifest::{Error, Reason, Result};
use tar::{Archive, EntryType, Header, PaxExtensions};

use crate::{MAX_DEPTH, MAX_ENTRIES, cannot_write, shown};

/// The limit on one entry's pax records, which are read into memory.
const MAX_RECORD_BYTES: u64 = 16 << 10;
const COPY_BYTES: usize = 256 << 10;
/// Everything is writable for all, since a server may drop to another user after it has started.
/// The folder is the pod's own.
const FOLDER_MODE: u32 = 0o777;
const FILE_MODE: u32 = 0o666;
const EXECUTABLE_BITS: u32 = 0o111;

/// What an entry's pax records say.
#[derive(Default)]
struct Records {
    path: Option<PathBuf>,
    link_target: Option<PathBuf>,
    modified: Option<SystemTime>,
}

struct OpenFolder {
    path: PathBuf,
    modified: SystemTime,
}

struct Unpacker<'a> {
    root: &'a Path,
    /// The folders that further entries may be in, from the outermost.
    open_folders: Vec<OpenFolder>,
    buffer: Vec<u8>,
}

/// It fails with `UnsafeArchive` exactly if the tar itself is at fault, or ends too soon.
pub fn unpack(tar: impl Read, folder: &Path) -> Result<()> {
    let mut unpacker = Unpacker {
        root: folder,
        open_folders: Vec::new(),
        buffer: vec![0; COPY_BYTES],
    };
    let mut archive = Archive::new(tar);
    let mut records = Records::default();
    let mut count = 0;
    // In raw mode the parser reads no extension by itself, which it would do with no limit.
    for entry in archive.entries().map_err(malformed)?.raw(true) {
        let mut entry = entry.map_err(malformed)?;
        let header = entry.header().clone();
        if header.entry_type() == EntryType::XHeader {
            records = Records::read(&mut entry)?;
            continue;
        }

        count += 1;
        if count > MAX_ENTRIES {
            return Err(refused(format!("it has more than {MAX_ENTRIES} entries")));
        }
        unpacker.add(&header, std::mem::take(&mut records), &mut entry)?;
    }
    unpacker.close_folders_inside(Path::new(""))
}

fn refused(cause: impl std::fmt::Display) -> Error {
    Error::new(
        Reason::UnsafeArchive,
        format!("the archive is unusable, since {cause}"),
    )
}

fn malformed(error: io::Error) -> Error {
    let cause = modelcache_manifest::quoted(&error.to_string());
    refused(format!("it is no whole tar ({cause})"))
}

fn path_of(bytes: &[u8]) -> PathBuf {
    OsStr::from_bytes(bytes).into()
}

/// Parses seconds since 1970, with a decimal fraction.
fn parse_time(text: &str) -> Option<SystemTime> {
    let (seconds, fraction) = text.split_once('.').unwrap_or((text, ""));
    let nanoseconds = format!("{fraction:0<9.9}").parse().ok()?;
    let since = Duration::new(seconds.parse().ok()?, nanoseconds);
    SystemTime::UNIX_EPOCH.checked_add(since)
}

impl Records {
    fn read(entry: &mut tar::Entry<impl Read>) -> Result<Self> {
        if entry.size() > MAX_RECORD_BYTES {
            return Err(refused("a header is too long"));
        }
        let mut content = Vec::new();
        entry.read_to_end(&mut content).map_err(malformed)?;

        let mut records = Self::default();
        for record in PaxExtensions::new(&content) {
            let record = record.map_err(malformed)?;
            match record.key_bytes() {
                b"path" => records.path = Some(path_of(record.value_bytes())),
                b"linkpath" => records.link_target = Some(path_of(record.value_bytes())),
                b"mtime" => {
                    let time = record.value().ok().and_then(parse_time);
                    records.modified = Some(time.ok_or_else(|| refused("a date is malformed"))?);
                }
                _ => {}
            }
        }
        Ok(records)
    }
}

impl Unpacker<'_> {
    fn add(&mut self, header: &Header, records: Records, content: &mut impl Read) -> Result<()> {
        let path = records
            .path
            .unwrap_or_else(|| path_of(&header.path_bytes()));
        let modified = records.modified.unwrap_or(SystemTime::UNIX_EPOCH);
        // This drops a final slash or dot, with which the kernel would follow a link.
        let path: PathBuf = path.components().collect();
        self.enter_parent(&path)?;

        let on_disk = self.root.join(&path);
        let not_created = |error| not_created(&path, &error);
        match header.entry_type() {
            EntryType::Directory => {
                fs::create_dir(&on_disk).map_err(not_created)?;
                self.open_folders.push(OpenFolder { path, modified });
            }
            EntryType::Regular => {
                let mode = FILE_MODE | (header.mode().map_err(malformed)? & EXECUTABLE_BITS);
                let mut file = File::create_new(&on_disk).map_err(not_created)?;
                let size = self.copy(content, &mut file, &path)?;
                if size != header.size().map_err(malformed)? {
                    return Err(refused("it ends inside a file"));
                }
                finish(&file, mode, modified).map_err(not_created)?;
            }
            EntryType::Symlink => {
                let in_header = || path_of(&header.link_name_bytes().unwrap_or_default());
                let target = records.link_target.unwrap_or_else(in_header);
                symlink(target, &on_disk).map_err(not_created)?;
            }
            _ => {
                let path = shown(&path);
                return Err(refused(format!("{path} is no file, folder or link")));
            }
        }
        Ok(())
    }

    /// Fails unless the path's parent is the root, or an open folder.
    fn enter_parent(&mut self, path: &Path) -> Result<()> {
        let is_plain = path
            .components()
            .all(|part| matches!(part, Component::Normal(_)));
        let Some(parent) = path.parent().filter(|_| is_plain) else {
            return Err(refused(format!("{} leaves the folder", shown(path))));
        };
        if path.components().count() > MAX_DEPTH {
            return Err(refused(format!("it has more than {MAX_DEPTH} levels")));
        }

        self.close_folders_inside(parent)?;
        if self.open_folders.is_empty() && !parent.as_os_str().is_empty() {
            let path = shown(path);
            return Err(refused(format!("{path} does not follow its folder")));
        }
        Ok(())
    }

    /// Closes the open folders, from the innermost, up to but not including `parent`. A folder is
    /// dated only now, since each new entry changes its date.
    fn close_folders_inside(&mut self, parent: &Path) -> Result<()> {
        while let Some(folder) = self.open_folders.pop_if(|folder| folder.path != parent) {
            File::open(self.root.join(&folder.path))
                .and_then(|file| finish(&file, FOLDER_MODE, folder.modified))
                .map_err(|error| not_created(&folder.path, &error))?;
        }
        Ok(())
    }

    /// Unlike `io::copy`, it tells a fault of the tar from one of the disk.
    fn copy(&mut self, content: &mut impl Read, file: &mut File, path: &Path) -> Result<u64> {
        let mut copied = 0;
        loop {
            let length = content.read(&mut self.buffer).map_err(malformed)?;
            if length == 0 {
                return Ok(copied);
            }
            file.write_all(&self.buffer[..length])
                .map_err(|error| cannot_write(path, &error))?;
            copied += length as u64;
        }
    }
}

fn finish(file: &File, mode: u32, modified: SystemTime) -> io::Result<()> {
    file.set_permissions(Permissions::from_mode(mode))?;
    file.set_modified(modified)
}

fn not_created(path: &Path, error: &io::Error) -> Error {
    match error.kind() {
        ErrorKind::AlreadyExists
        | ErrorKind::InvalidFilename
        | ErrorKind::InvalidInput
        | ErrorKind::NotFound => refused(format!("{} cannot be made ({error})", shown(path))),
        _ => cannot_write(path, error),
    }
}
