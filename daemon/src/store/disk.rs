//! Durable file operations, and errors that say what to do.

use std::{
    fs::{self, File, Permissions},
    io::{self, ErrorKind, Write},
    os::unix::fs::PermissionsExt,
    path::{Path, PathBuf},
    time::SystemTime,
};

use nix::{
    fcntl::AT_FDCWD,
    sys::{
        stat::{UtimensatFlags, utimensat},
        time::TimeSpec,
    },
};

use modelcache_manifest::{Error, Reason, Result};

pub trait Doing<T> {
    fn doing(self, action: &str, path: &Path) -> Result<T>;
}

impl<T, E: Into<io::Error>> Doing<T> for Result<T, E> {
    fn doing(self, action: &str, path: &Path) -> Result<T> {
        self.map_err(|error| {
            let error = error.into();
            let (reason, remedy) = match error.kind() {
                ErrorKind::StorageFull | ErrorKind::QuotaExceeded => (Reason::NoSpace, "free some space on that disk"),
                ErrorKind::ReadOnlyFilesystem => {
                    (Reason::CacheUnusable, "mount the disk writable, or choose another --cache-dir")
                }
                ErrorKind::PermissionDenied => {
                    (Reason::CacheUnusable, "let this user write to the cache folder, or choose another --cache-dir")
                }
                _ => (Reason::CacheUnusable, "check that path and its disk, or choose another --cache-dir"),
            };
            Error::new(reason, format!("cannot {action} {}: {error}; {remedy}", path.display()))
        })
    }
}

pub fn absent_is_none<T>(result: io::Result<T>) -> io::Result<Option<T>> {
    match result {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
        other => other.map(Some),
    }
}

/// Opens for reading and writing, and creates the file if need be.
pub fn open(path: &Path) -> Result<File> {
    File::options().read(true).write(true).create(true).truncate(false).open(path).doing("open", path)
}

pub fn remove(path: &Path) -> Result<()> {
    let is_folder = path.symlink_metadata().is_ok_and(|found| found.is_dir());
    absent_is_none(if is_folder { fs::remove_dir_all(path) } else { fs::remove_file(path) }).doing("remove", path)?;
    Ok(())
}

/// A missing folder has no entries.
pub fn entries(folder: &Path) -> Result<Vec<PathBuf>> {
    let listing = absent_is_none(fs::read_dir(folder)).doing("list", folder)?.into_iter().flatten();
    listing.map(|entry| entry.map(|entry| entry.path()).doing("list", folder)).collect()
}

/// By path, since a damaged file may not open.
pub fn set_date(path: &Path, date: SystemTime) -> io::Result<()> {
    let date = TimeSpec::from_duration(date.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default());
    Ok(utimensat(AT_FDCWD, path, &date, &date, UtimensatFlags::NoFollowSymlink)?)
}

pub fn sync_folder(path: &Path) -> Result<()> {
    File::open(path).and_then(|folder| folder.sync_all()).doing("sync", path)
}

/// World-readable whatever the umask, since pods read as any user. Returns whether it was new.
pub fn create_folder(path: &Path) -> Result<bool> {
    match fs::create_dir(path) {
        Err(_) if path.is_dir() => Ok(false),
        created => {
            created.and_then(|()| fs::set_permissions(path, Permissions::from_mode(0o755))).doing("create", path)?;
            Ok(true)
        }
    }
}

/// Creates a folder and those above it, durably.
pub fn create_folders(path: &Path) -> Result<()> {
    let Some(parent) = path.parent().filter(|_| !path.is_dir()) else { return Ok(()) };
    create_folders(parent)?;
    if create_folder(path)? { sync_folder(parent) } else { Ok(()) }
}

pub fn rename_durably(from: &Path, to: &Path) -> Result<()> {
    fs::rename(from, to).doing("write", to)?;
    to.parent().map_or(Ok(()), sync_folder)
}

/// After a crash, `path` has its old content or the new.
pub fn replace(path: &Path, content: &[u8], scratch: &Path) -> Result<()> {
    let written = File::create(scratch).and_then(|mut file| file.write_all(content).and_then(|()| file.sync_all()));
    written.doing("write", path).and_then(|()| rename_durably(scratch, path)).inspect_err(|_| drop(remove(scratch)))
}

/// Starts writing `start` out, and waits for everything before `wait_until`. Dirty pages count against a pod's memory.
#[cfg(target_os = "linux")]
#[allow(unsafe_code, reason = "nix has no wrapper for sync_file_range")]
pub fn write_back(file: &File, start: std::ops::Range<u64>, wait_until: u64) -> io::Result<()> {
    use std::os::fd::AsRawFd;

    use nix::{errno::Errno, libc};

    let sync = |range: std::ops::Range<u64>, flags| {
        if range.is_empty() {
            return Ok(());
        }
        let offset = range.start as _;
        let length = (range.end - range.start) as _;
        // SAFETY: the call takes no pointer, and the descriptor stays open while `file` is borrowed.
        match Errno::result(unsafe { libc::sync_file_range(file.as_raw_fd(), offset, length, flags) }) {
            // A write error is reported once only, so the final fsync would not repeat it.
            Err(errno @ (Errno::EIO | Errno::ENOSPC | Errno::EDQUOT)) => Err(io::Error::from(errno)),
            _ => Ok(()),
        }
    };
    sync(start, libc::SYNC_FILE_RANGE_WRITE)?;
    sync(0..wait_until, libc::SYNC_FILE_RANGE_WAIT_BEFORE)
}

#[cfg(not(target_os = "linux"))]
pub fn write_back(_: &File, _: std::ops::Range<u64>, _: u64) -> io::Result<()> {
    Ok(())
}

/// Takes the blocks now, so that nobody else can. Not on tmpfs, where that costs a third as much as the download.
#[cfg(target_os = "linux")]
pub fn allocate(file: &File, bytes: u64) -> io::Result<()> {
    use nix::{errno::Errno, fcntl, sys::statfs};

    if statfs::fstatfs(file)?.filesystem_type() == statfs::TMPFS_MAGIC {
        return file.set_len(bytes);
    }
    match fcntl::fallocate(file, fcntl::FallocateFlags::empty(), 0, bytes as _) {
        Err(Errno::EOPNOTSUPP) => file.set_len(bytes),
        other => Ok(other?),
    }
}

#[cfg(not(target_os = "linux"))]
pub fn allocate(file: &File, bytes: u64) -> io::Result<()> {
    file.set_len(bytes)
}
