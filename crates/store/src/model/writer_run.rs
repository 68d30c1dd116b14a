//! Manages the folders that writers write into, and checks and stores the files that they leave.
//!
//! Each run has a folder and a marker file. The marker holds the boot id of the node at the time
//! when the folder was created, and the run is *open* while that id is current. A writer may change
//! its folder while this module reads it.
//!
//! Files are hard-linked into the store and not moved, so the folder stays complete until its
//! revision is published. A crash of the daemon therefore loses nothing. A reboot of the node loses
//! the run, because its files may not have reached the disk.

use std::{
    collections::{HashMap, hash_map::Entry},
    fs::{File, Metadata, Permissions},
    os::unix::fs::{MetadataExt, PermissionsExt},
    path::{Path, PathBuf},
    rc::Rc,
};

use modelcache_manifest::{
    Error, Filter, Identity, Name, Pin, Reason, RelPath, Result, Seal, SealedFile, WRITER_FOLDER,
    Warning, quoted, weights,
};

use super::writer_folder::{Purpose, Size, truncate_file, unusable, walk};
use crate::{
    Activity, Store,
    blob::{Blob, Effort, Lease, Provenance, hash_with_table, stamp},
    fs::{self, IoContext},
    layout,
};

/// The folder in which the Hub's client keeps metadata about its downloads. It is never part of the
/// model, because it contains dates and would differ between any two runs.
const HUB_CLIENT_METADATA: &str = ".cache/huggingface/";

/// The files of a run, after they are stored as blobs.
pub struct WriterOutput {
    pub seal: Seal,
    pub warnings: Vec<Warning>,
}

/// The writers' folders of one store. A *run* is one attempt of a writer's Job.
#[derive(Clone, Copy)]
pub struct WriterRuns<'a> {
    store: &'a Store,
}

impl<'a> WriterRuns<'a> {
    pub(crate) fn new(store: &'a Store) -> Self {
        Self { store }
    }

    fn is_open(&self, run: &Name) -> bool {
        let marker = self.store.layout.run_marker(run);
        std::fs::read_to_string(marker).is_ok_and(|recorded| recorded == boot_id())
    }

    /// Creates the run's folder, unless the run is open already.
    pub fn open(&self, run: &Name) -> Result<()> {
        if self.is_open(run) {
            return Ok(());
        }

        let _activity = self.store.begin()?;
        self.close(run)?;
        fs::create_folder(&self.store.layout.run(run))?;

        let marker = self.store.layout.run_marker(run);
        std::fs::write(&marker, boot_id()).context("write", &marker)
    }

    /// Fails if the writer has made more files, or deeper folders, than a run may have.
    pub fn bytes_written(&self, run: &Name) -> Result<u64> {
        let mut size = Size::default();
        size.add(&self.store.layout.run(run), |_| true)?;
        Ok(size.content)
    }

    /// Returns the bytes that all runs' folders take, without the files that are also blobs.
    pub(crate) fn unstored_bytes(&self) -> u64 {
        let is_unstored = |file: &Metadata| !stamp::is_stamped(file) || file.nlink() == 1;
        let mut size = Size::default();
        for folder in fs::entries(&self.store.layout.runs()).unwrap_or_default() {
            // A run that is beyond its limits is about to fail.
            let _ = size.add(&folder, is_unstored);
        }
        size.content.saturating_add(size.entries.bytes)
    }

    /// Frees the space of a failed run by truncating its files. Removing them would not be enough,
    /// since the writer may still have them open.
    pub fn truncate(&self, run: &Name) {
        let _ = fs::remove(&self.store.layout.run_marker(run));

        let folder = self.store.layout.run(run);
        let _ = walk(&folder, Purpose::Remove, |path, metadata| {
            let _ = truncate_file(path, metadata);
            Ok(())
        });
    }

    /// Removes the run's folder. The marker is removed first, so that a partly removed folder is
    /// never mistaken for a writer's output.
    pub fn close(&self, run: &Name) -> Result<()> {
        fs::remove(&self.store.layout.run_marker(run))?;

        // The walk resets permissions and lifts deep folders, which could prevent the removal.
        let folder = self.store.layout.run(run);
        walk(&folder, Purpose::Remove, |_, _| Ok(()))?;
        fs::remove(&folder)
    }

    /// Closes every run that is not in `kept`, and returns their names.
    pub fn close_all_except(&self, kept: &[Name]) -> Result<Vec<Name>> {
        let mut runs: Vec<Name> = layout::names_in(&self.store.layout.runs())?;
        runs.retain(|run| !kept.contains(run));
        runs.sort();
        runs.dedup();

        let outcomes: Vec<_> = runs.iter().map(|run| self.close(run)).collect();
        outcomes.into_iter().collect::<Result<()>>()?;
        Ok(runs)
    }

    /// Checks, hashes and stores the files that the writer has left, and adds them to the lease.
    pub fn ingest(
        &self,
        _: &Activity,
        run: &Name,
        pin: &Pin,
        identity: &Identity,
        lease: &Lease,
    ) -> Result<WriterOutput> {
        if !self.is_open(run) {
            let message = "the node restarted or lost its disk after the writer began, so its \
                files cannot be trusted";
            return Err(Error::new(Reason::WriterFailed, message));
        }

        let folder = self.store.layout.run(run);
        let root = folder.canonicalize().context("find", &folder)?;
        let Listing { files, warnings } = list_output(&root, identity)?;
        let mut by_inode = HashMap::new();
        let files: Vec<HashedFile> = files
            .into_iter()
            .map(|listed| protect_and_hash(listed, &mut by_inode))
            .collect::<Result<_>>()?;

        let seal = Seal {
            files: files.iter().map(|file| file.sealed.clone()).collect(),
        };
        if let Some(expected) = identity.sha256
            && seal.files.iter().any(|file| file.sha256 != expected)
        {
            let message = format!(
                "the writer's files are not the one with SHA-256 {expected}; nothing was published"
            );
            return Err(Error::new(Reason::DigestMismatch, message));
        }

        let pin = seal.fill_pin(pin.clone())?;
        self.store_as_blobs(&files, &pin, lease)?;
        Ok(WriterOutput { seal, warnings })
    }

    /// Stores each file as a blob, and records it under its fetch key. `files` must be in the same
    /// order as the pin's files.
    fn store_as_blobs(&self, files: &[HashedFile], pin: &Pin, lease: &Lease) -> Result<()> {
        let blobs = self.store.blobs();
        for (file, pinned) in files.iter().zip(pin.files()) {
            let blob = Blob::from(&file.sealed);
            blobs.link(&file.real_path, blob, &file.piece_table, lease)?;

            if let Some(lock) = blobs.try_lock(pin.fetch_key(pinned))? {
                let provenance =
                    Provenance::now(blob, pin.origin().to_string(), pinned.path.clone());
                lock.record(&provenance)?;
            }
        }
        Ok(())
    }
}

/// Returns an id that changes whenever the node restarts. A writer does not sync its files, so a
/// power cut can truncate them and leave no other sign.
fn boot_id() -> String {
    std::fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap_or_default()
}

struct Listing {
    /// The selected files, sorted by path.
    files: Vec<ListedFile>,
    warnings: Vec<Warning>,
}

#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct ListedFile {
    /// The path in the model.
    path: RelPath,
    /// The regular file that holds the content, with all links resolved.
    real_path: PathBuf,
}

/// Lists the files in a run's folder, and applies the filters to them.
fn list_output(root: &Path, identity: &Identity) -> Result<Listing> {
    let selection = &identity.selection;
    let mut filter = Filter::new(selection);
    let mut files = Vec::new();
    let mut listed = weights::Listed::new();
    walk(root, Purpose::Read, |path, metadata| {
        if metadata.is_dir() {
            return Ok(());
        }
        let relative = path.strip_prefix(root).unwrap_or(path);
        let Some(name) = relative.to_str() else {
            return Err(unusable(format!(
                "the writer's {relative:?} has a name that is not UTF-8"
            )));
        };

        let is_selected = filter.list(name)? && !name.starts_with(HUB_CLIENT_METADATA);
        listed.insert(name.into(), is_selected);
        if is_selected {
            files.push(ListedFile {
                path: name.parse()?,
                real_path: resolve_file(root, path, name)?,
            });
        }
        Pin::check_count(files.len())
    })?;

    weights::check_numbered_shards(&listed)?;
    if listed.is_empty() {
        return Err(unusable(format!(
            "the writer left no file in {WRITER_FOLDER}"
        )));
    }
    if files.is_empty() {
        let count = listed.len();
        let message = format!(
            "the filter ({selection}) matches none of the writer's {count} files; change it"
        );
        return Err(Error::new(Reason::NoFilesSelected, message));
    }

    RelPath::check_folder_count(files.iter().map(|file| &file.path))?;
    files.sort();
    Ok(Listing {
        files,
        warnings: weights::filter_warnings(&listed, &filter),
    })
}

/// Returns the regular file that holds the content of `path`. Fails unless that file is inside
/// `root`. Messages refer to the file as `name`.
fn resolve_file(root: &Path, path: &Path, name: &str) -> Result<PathBuf> {
    let target = match std::fs::read_link(path) {
        Ok(link_target) => match link_target.strip_prefix(WRITER_FOLDER) {
            // In the writer's container, `root` is mounted at `WRITER_FOLDER`.
            Ok(relative) => root.join(relative),
            Err(_) => path.with_file_name(&link_target),
        },
        Err(_) => path.to_owned(),
    };

    let name = quoted(name);
    let real_path = match target.canonicalize() {
        Ok(real_path) if real_path.starts_with(root) => real_path,
        _ => {
            let what =
                format!("the writer's {name} is a link to nothing, or to outside its folder");
            return Err(unusable(what));
        }
    };
    if !real_path.is_file() {
        let what = format!("the writer's {name} is a special file, or a link to a folder");
        return Err(unusable(what));
    }
    Ok(real_path)
}

struct HashedFile {
    sealed: SealedFile,
    real_path: PathBuf,
    piece_table: Rc<[u8]>,
}

/// Makes a file read-only, and then hashes it. A file with several names is hashed once.
fn protect_and_hash(
    listed: ListedFile,
    by_inode: &mut HashMap<u64, (Blob, Rc<[u8]>)>,
) -> Result<HashedFile> {
    let ListedFile { path, real_path } = listed;
    std::fs::set_permissions(&real_path, Permissions::from_mode(0o444))
        .context("protect", &real_path)?;
    let file = File::open(&real_path).context("open", &real_path)?;
    let found = file.metadata().context("read", &real_path)?;
    let (blob, piece_table) = match by_inode.entry(found.ino()) {
        Entry::Occupied(known) => known.into_mut(),
        Entry::Vacant(entry) => {
            let (hashed, table) =
                hash_with_table(&file, Effort::ONE_THREAD).context("read", &real_path)?;
            let blob = Blob {
                sha256: hashed.sha256,
                size: hashed.size,
            };
            entry.insert((blob, table.into()))
        }
    };
    if found.len() != blob.size {
        return Err(unusable(format!(
            "the writer's {path} has changed while it was read"
        )));
    }

    let sealed = SealedFile {
        path,
        size: blob.size,
        sha256: blob.sha256,
    };
    Ok(HashedFile {
        sealed,
        real_path,
        piece_table: piece_table.clone(),
    })
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::symlink;

    use modelcache_manifest::{Digest, Origin, Request};

    use super::*;
    use crate::space::Budget;

    /// Lets `write` fill a run's folder, and ingests that folder with `*.log` excluded. Returns the
    /// path and the digest of each sealed file.
    fn ingest(write: impl FnOnce(&Path)) -> Result<Vec<(String, Digest)>> {
        let folder = tempfile::tempdir().unwrap();
        let store = Store::open(folder.path(), Budget::UNLIMITED).unwrap();
        let run: Name = "run".parse().unwrap();
        store.writer_runs().open(&run).unwrap();
        write(&store.layout.run(&run));

        let origin = Origin::Writer {
            name: run.clone(),
            id: "1".into(),
        };
        let pin = Pin::new(origin, Vec::new()).unwrap();
        let identity = Request::parse("o/m", &[], &["*.log".into()], "")
            .unwrap()
            .identity();
        let outcome = store.writer_runs().ingest(
            &store.begin().unwrap(),
            &run,
            &pin,
            &identity,
            &store.blobs().lease(),
        );
        let blobs = fs::entries(&store.layout.blobs()).unwrap();
        assert_eq!(blobs.is_empty(), outcome.is_err());

        store.writer_runs().close_all_except(&[]).unwrap();
        assert_eq!(
            fs::entries(&store.layout.runs()).unwrap(),
            Vec::<PathBuf>::new()
        );

        let files = outcome?.seal.files;
        Ok(files
            .iter()
            .map(|file| (file.path.to_string(), file.sha256))
            .collect())
    }

    /// Returns the error message for a folder with one valid file, and a second entry that `create`
    /// makes at the given path.
    fn error_beside_a_valid_file(create: impl FnOnce(&Path)) -> String {
        let outcome = ingest(|root| {
            std::fs::write(root.join("a"), "x").unwrap();
            create(&root.join("b"));
        });
        outcome.unwrap_err().message
    }

    #[test]
    fn links_inside_the_folder_become_files_and_filters_apply() {
        let files = ingest(|root| {
            std::fs::create_dir_all(root.join(HUB_CLIENT_METADATA)).unwrap();
            for name in ["w", "run.log", ".cache/huggingface/notes"] {
                std::fs::write(root.join(name), "x").unwrap();
            }
            symlink("../w", root.join(".cache/relative")).unwrap();
            symlink("/mnt/models/w", root.join("absolute")).unwrap();
            std::fs::set_permissions(root.join(".cache"), Permissions::from_mode(0o000)).unwrap();
        });

        let expected =
            [".cache/relative", "absolute", "w"].map(|name| (name.to_owned(), Digest::of("x")));
        assert_eq!(files.unwrap(), expected);
    }

    #[test]
    fn unusable_output_is_refused_and_none_of_it_is_stored() {
        for target in [
            "/etc/passwd",
            "../../format",
            "/mnt/models/../../format",
            "absent",
            "b",
        ] {
            let message = error_beside_a_valid_file(|path| symlink(target, path).unwrap());
            assert!(message.contains("outside its folder"), "{target}");
        }

        let message = error_beside_a_valid_file(|path| {
            nix::unistd::mkfifo(path, nix::sys::stat::Mode::S_IRWXU).unwrap();
        });
        assert!(message.contains("special file"));

        let message = error_beside_a_valid_file(|path| symlink(".", path).unwrap());
        assert!(message.contains("link to a folder"));

        // A different boot id in the marker simulates a reboot.
        let message = error_beside_a_valid_file(|path| {
            let marker = path.parent().unwrap().with_extension("open");
            std::fs::write(marker, "other").unwrap();
        });
        assert!(message.contains("restarted"));

        let message = ingest(|_| ()).unwrap_err().message;
        assert!(message.contains("no file"));
    }
}
