//! Walks, measures and empties a folder that a writer controls, and may be changing.

use std::{
    collections::HashSet,
    fs::{File, Metadata, Permissions},
    os::unix::fs::{MetadataExt, OpenOptionsExt, PermissionsExt},
    path::{Path, PathBuf},
};

use modelcache_manifest::{Error, Reason, Result};

use crate::{
    blob::stamp,
    fs::{self, IoContext},
    space::Footprint,
};

const MAX_ENTRIES: u64 = 1_000_000;
/// The most bytes that the paths of all entries may have together.
const MAX_PATH_BYTES: usize = 128 << 20;
/// A folder whose path is longer or deeper than this is not entered. The system could not name all
/// that is below it.
const MAX_FOLDER_PATH_BYTES: usize = 2048;
const MAX_DEPTH: usize = 64;

#[derive(Clone, Copy, PartialEq)]
pub enum Purpose {
    /// A folder that cannot be listed is skipped, since a running writer may have locked it for a
    /// while.
    Measure,
    /// Every folder's permissions are reset.
    Read,
    /// Like `Read`, but with no limits. A folder that lies too deep is moved to the top.
    Remove,
}

pub fn unusable(what: String) -> Error {
    let message = format!("{what}; nothing was published; fix the writer");
    Error::new(Reason::WriterOutputUnusable, message)
}

/// Visits everything below `root`. Links are not followed.
pub fn walk(
    root: &Path,
    purpose: Purpose,
    mut visit: impl FnMut(&Path, &Metadata) -> Result<()>,
) -> Result<()> {
    let mut entries = 0;
    let mut path_bytes = 0;
    let mut folders = vec![root.to_owned()];
    while let Some(folder) = folders.pop() {
        for entry in list(&folder, purpose)? {
            let mut path = entry.context("list", &folder)?.path();
            let Some(metadata) =
                fs::metadata(&path).or_else(|error| skip_if_measuring(error, purpose))?
            else {
                continue;
            };
            let relative = path.strip_prefix(root).unwrap_or(&path);
            entries += 1;
            path_bytes += relative.as_os_str().len();
            if purpose != Purpose::Remove && (entries > MAX_ENTRIES || path_bytes > MAX_PATH_BYTES)
            {
                return Err(unusable(
                    "the writer made more than 1,000,000 files, or 128 MiB of names".into(),
                ));
            }

            visit(&path, &metadata)?;
            if !metadata.is_dir() {
                continue;
            }
            if relative.as_os_str().len() > MAX_FOLDER_PATH_BYTES
                || relative.iter().count() > MAX_DEPTH
            {
                if purpose != Purpose::Remove {
                    return Err(unusable(format!(
                        "the writer made a folder that is more than {MAX_DEPTH} levels or \
                         {MAX_FOLDER_PATH_BYTES} bytes deep"
                    )));
                }
                path = move_to_top(&path, root)?;
            }
            folders.push(path);
        }
    }
    Ok(())
}

fn skip_if_measuring<T>(error: Error, purpose: Purpose) -> Result<Option<T>> {
    if purpose == Purpose::Measure {
        Ok(None)
    } else {
        Err(error)
    }
}

fn unlock(folder: &Path) {
    let _ = std::fs::set_permissions(folder, Permissions::from_mode(0o755));
}

fn list(
    folder: &Path,
    purpose: Purpose,
) -> Result<impl Iterator<Item = std::io::Result<std::fs::DirEntry>> + use<>> {
    if purpose != Purpose::Measure {
        unlock(folder);
    }
    let listing = fs::absent_is_none(std::fs::read_dir(folder)).context("list", folder);
    Ok(listing
        .or_else(|error| skip_if_measuring(error, purpose))?
        .into_iter()
        .flatten())
}

fn move_to_top(folder: &Path, root: &Path) -> Result<PathBuf> {
    let moved = root.join(format!("{:032x}", fastrand::u128(..)));
    unlock(folder);
    std::fs::rename(folder, &moved).context("remove", folder)?;
    Ok(moved)
}

#[derive(Default)]
pub struct Size {
    /// The total length of the files. One with several hard links counts once.
    pub content: u64,
    /// What the files, links and folders take beyond that.
    pub entries: Footprint,
}

impl Size {
    /// Adds what is below `folder` and `is_counted` accepts. After an error it has what was seen.
    pub fn add(&mut self, folder: &Path, is_counted: impl Fn(&Metadata) -> bool) -> Result<()> {
        let mut seen_inodes = HashSet::new();
        walk(folder, Purpose::Measure, |_, found| {
            if is_counted(found) {
                self.entries += Footprint::of_entries(1);
                if !found.is_dir() && (found.nlink() == 1 || seen_inodes.insert(found.ino())) {
                    self.content = self.content.saturating_add(found.len());
                }
            }
            Ok(())
        })
    }
}

/// Empties the file at `path`, if it is still the regular file that `listed` describes.
pub fn truncate_file(path: &Path, listed: &Metadata) -> std::io::Result<()> {
    // The writer may have replaced the file with a link since it was listed.
    let flags = nix::libc::O_NOFOLLOW | nix::libc::O_NONBLOCK;
    let file = File::options().write(true).custom_flags(flags).open(path)?;
    let opened = file.metadata()?;
    let is_listed_file = opened.ino() == listed.ino() && opened.is_file();

    // A stamped file is left alone, since it may be a blob by now.
    if is_listed_file && !stamp::is_stamped(&opened) {
        file.set_len(0)?;
    }
    Ok(())
}
