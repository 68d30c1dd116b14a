//! A writer's folder: opening it, and checking and storing what the writer left there.
//!
//! Files are linked into the store and not moved, so the folder stays complete until its revision
//! is published.

use std::{
    collections::HashSet,
    fs::{File, Metadata, Permissions},
    os::unix::fs::{MetadataExt, OpenOptionsExt, PermissionsExt},
    path::{Path, PathBuf},
};

use modelcache_manifest::{Error, Identity, Name, Pin, Reason, RelPath, Result, Seal, SealedFile, WRITER_FOLDER, Warning, quoted, weights};

use crate::{
    Activity, Store,
    blob::{Blob, Effort, Lease, Provenance, hash_with_table, stamp},
    fs::{self, IoContext},
    layout,
};

/// What the Hub's client keeps beside its downloads. It has dates in it, so two runs would never agree.
const CLIENT_NOTES: &str = ".cache/huggingface/";

fn unusable(what: String) -> Error {
    Error::new(Reason::WriterOutputUnusable, format!("{what}; nothing was published; mend the writer"))
}

/// A writer syncs nothing, so after a power cut its files may be short with no sign of it.
fn boot_id() -> String {
    std::fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap_or_default()
}

/// Visits all that is no folder, and follows no link. `unlocks` undoes what the writer's modes would forbid.
fn walk(root: &Path, unlocks: bool, mut visit: impl FnMut(&Path, &Metadata) -> Result<()>) -> Result<()> {
    let mut pending = vec![root.to_owned()];
    while let Some(path) = pending.pop() {
        match fs::absent_is_none(path.symlink_metadata()).context("read", &path)? {
            Some(found) if found.is_dir() => {
                if unlocks {
                    let _ = std::fs::set_permissions(&path, Permissions::from_mode(0o755));
                }
                // A running writer may have locked it for now.
                pending.extend(fs::entries(&path).or_else(|it| if unlocks { Err(it) } else { Ok(Vec::new()) })?);
            }
            Some(found) => visit(&path, &found)?,
            None => {}
        }
    }
    Ok(())
}

/// The length of all that is below `folder`. A file with several names counts once.
fn bytes_in(folder: &Path, counts: impl Fn(&Metadata) -> bool) -> u64 {
    let mut seen = HashSet::new();
    let mut bytes = 0_u64;
    let _ = walk(folder, false, |_, found| {
        if counts(found) && (found.nlink() == 1 || seen.insert(found.ino())) {
            bytes = bytes.saturating_add(found.len());
        }
        Ok(())
    });
    bytes
}

/// The plain file that holds the content of `path`, which is inside `root`.
fn content_of(root: &Path, path: &Path, name: &str) -> Result<PathBuf> {
    let target = match std::fs::read_link(path) {
        Ok(target) => target.strip_prefix(WRITER_FOLDER).map_or(path.with_file_name(&target), |it| root.join(it)),
        Err(_) => path.into(),
    };
    let target = target.canonicalize().ok().filter(|target| target.starts_with(root));
    match target {
        None => Err(unusable(format!("the writer's {} is a link to nothing, or to outside its folder", quoted(name)))),
        Some(target) if target.is_file() => Ok(target),
        Some(_) => Err(unusable(format!("the writer's {} is a special file, or a link to a folder", quoted(name)))),
    }
}

struct Listing {
    /// The selected ones, sorted, each with where its content is.
    files: Vec<(RelPath, PathBuf)>,
    warnings: Vec<Warning>,
}

fn list(root: &Path, identity: &Identity) -> Result<Listing> {
    let mut files = Vec::new();
    let mut listed = weights::Listed::new();
    walk(root, true, |path, _| {
        let name = path.strip_prefix(root).unwrap_or(path);
        let name =
            name.to_str().ok_or_else(|| unusable(format!("the writer's {name:?} has a name that is not UTF-8")))?;
        let is_selected = identity.selection.selects(name) && !name.starts_with(CLIENT_NOTES);
        listed.insert(name.into(), is_selected);
        if is_selected {
            files.push((name.parse()?, content_of(root, path, name)?));
        }
        Pin::check_count(files.len())
    })?;
    weights::check_numbered_shards(&listed)?;
    files.sort();
    match listed.len() {
        0 => Err(unusable(format!("the writer left no file in {WRITER_FOLDER}"))),
        count if files.is_empty() => Err(Error::new(
            Reason::NoFilesSelected,
            format!("the filter ({}) matches none of the writer's {count} files; change it", identity.selection),
        )),
        _ => Ok(Listing { files, warnings: weights::filter_warnings(&listed, &identity.selection) }),
    }
}

/// What a writer has left, now stored as blobs.
pub struct WriterOutput {
    pub seal: Seal,
    pub warnings: Vec<Warning>,
    /// Keeps the blobs until the revision is published.
    pub lease: Lease,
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
        std::fs::read_to_string(self.store.layout.run_marker(run)).is_ok_and(|boot| boot == boot_id())
    }

    /// Creates the run's folder, unless it is open already.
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

    pub fn bytes_written(&self, run: &Name) -> u64 {
        bytes_in(&self.store.layout.run(run), |_| true)
    }

    /// The bytes in all runs' folders, without the files that are blobs too.
    pub(crate) fn unstored_bytes(&self) -> u64 {
        bytes_in(&self.store.layout.runs(), |file| !stamp::is_stamped(file) || file.nlink() == 1)
    }

    /// Frees the space of a run that has failed, while its writer may still have the files open.
    pub fn truncate(&self, run: &Name) {
        let _ = fs::remove(&self.store.layout.run_marker(run));
        let flags = nix::libc::O_NOFOLLOW | nix::libc::O_NONBLOCK;
        let _ = walk(&self.store.layout.run(run), true, |path, listed| {
            // The writer may have put a link in the file's place since it was listed. A stamped
            // file may be a blob by now.
            if let Ok(file) = File::options().write(true).custom_flags(flags).open(path)
                && let Ok(opened) = file.metadata()
                && opened.ino() == listed.ino()
                && opened.is_file()
                && !stamp::is_stamped(&opened)
            {
                let _ = file.set_len(0);
            }
            Ok(())
        });
    }

    /// Removes the run's folder. The marker goes first, so that a folder that is half removed never
    /// passes for a writer's output.
    pub fn close(&self, run: &Name) -> Result<()> {
        let folder = self.store.layout.run(run);
        fs::remove(&self.store.layout.run_marker(run))?;
        walk(&folder, true, |_, _| Ok(()))?;
        fs::remove(&folder)
    }

    /// Returns the runs that it has closed.
    pub fn close_all_except(&self, kept: &[Name]) -> Result<Vec<Name>> {
        let mut runs: Vec<Name> = layout::names_in(&self.store.layout.runs())?;
        runs.retain(|run| !kept.contains(run));
        runs.sort();
        runs.dedup();
        for run in &runs {
            self.close(run)?;
        }
        Ok(runs)
    }

    /// Checks, hashes and stores what the writer has left.
    pub fn ingest(&self, _: &Activity, run: &Name, pin: &Pin, identity: &Identity) -> Result<WriterOutput> {
        if !self.is_open(run) {
            let message = "the node restarted or lost its disk after the writer began, so its \
                files cannot be trusted";
            return Err(Error::new(Reason::WriterFailed, message));
        }
        let folder = self.store.layout.run(run);
        let root = folder.canonicalize().context("find", &folder)?;
        let Listing { files, warnings } = list(&root, identity)?;
        let files: Vec<_> = files.into_iter().map(|(path, content)| hash(path, content)).collect::<Result<_>>()?;

        let seal = Seal { files: files.iter().map(|file| file.sealed.clone()).collect() };
        if let Some(expected) = identity.sha256
            && seal.files.iter().any(|file| file.sha256 != expected)
        {
            let message = format!(
                "the writer's files are not the one with SHA-256 {expected}; nothing was published"
            );
            return Err(Error::new(Reason::DigestMismatch, message));
        }

        let pin = pin.clone().with_files_of(&seal)?;
        let blobs = self.store.blobs();
        let lease = blobs.lease();
        for (file, pinned) in files.iter().zip(pin.files()) {
            let blob = Blob::from(&file.sealed);
            blobs.link(&file.content, blob, &file.table, &lease)?;
            if let Some(lock) = blobs.try_lock(pin.fetch_key(pinned))? {
                lock.record(&Provenance::now(blob, pin.origin().to_string(), pinned.path.clone()))?;
            }
        }
        Ok(WriterOutput { seal, warnings, lease })
    }
}

struct HashedFile {
    sealed: SealedFile,
    content: PathBuf,
    table: Vec<u8>,
}

fn hash(path: RelPath, content: PathBuf) -> Result<HashedFile> {
    std::fs::set_permissions(&content, Permissions::from_mode(0o444)).context("protect", &content)?;
    let file = File::open(&content).context("open", &content)?;
    let (hashed, table) = hash_with_table(&file, Effort::ONE_THREAD);
    if file.metadata().context("read", &content)?.len() != hashed.size {
        return Err(unusable(format!("the writer's {path} cannot be read to its end")));
    }
    let sealed = SealedFile { path, size: hashed.size, sha256: hashed.sha256 };
    Ok(HashedFile { sealed, content, table })
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::symlink;

    use modelcache_manifest::{Digest, Origin, Request};

    use super::*;
    use crate::space::Budget;

    fn take(write: impl FnOnce(&Path)) -> Result<Vec<(String, Digest)>> {
        let folder = tempfile::tempdir().unwrap();
        let run = "run".parse().unwrap();
        let store = Store::open(folder.path(), Budget::UNLIMITED).unwrap();
        store.writer_runs().open(&run).unwrap();
        write(&store.layout.run(&run));
        let pin = Pin::new(Origin::Writer { name: run.clone(), id: "1".into() }, Vec::new()).unwrap();
        let identity = Request::parse("o/m", &[], &["*.log".into()], "").unwrap().identity();
        let seal = store.writer_runs().ingest(&store.begin().unwrap(), &run, &pin, &identity);
        assert_eq!(fs::entries(&store.layout.blobs()).unwrap().is_empty(), seal.is_err());
        store.writer_runs().close_all_except(&[]).unwrap();
        assert_eq!(fs::entries(&store.layout.runs()).unwrap(), Vec::<std::path::PathBuf>::new());
        Ok(seal?.seal.files.iter().map(|file| (file.path.to_string(), file.sha256)).collect())
    }

    #[test]
    fn links_inside_the_folder_become_files_and_filters_apply() {
        let taken = take(|root| {
            std::fs::create_dir_all(root.join(CLIENT_NOTES)).unwrap();
            ["w", "run.log", ".cache/huggingface/notes"].iter().for_each(|it| std::fs::write(root.join(it), "x").unwrap());
            symlink("../w", root.join(".cache/relative")).unwrap();
            symlink("/mnt/models/w", root.join("absolute")).unwrap();
            std::fs::set_permissions(root.join(".cache"), Permissions::from_mode(0o000)).unwrap();
        });
        assert_eq!(taken.unwrap(), [".cache/relative", "absolute", "w"].map(|name| (name.to_owned(), Digest::of("x"))));
    }

    #[test]
    fn what_is_no_model_is_refused_and_nothing_of_it_is_stored() {
        let beside_a_file = |write: &dyn Fn(PathBuf)| {
            let taken = take(|root| {
                std::fs::write(root.join("a"), "x").unwrap();
                write(root.join("b"));
            });
            taken.unwrap_err().message
        };
        for target in ["/etc/passwd", "../../format", "/mnt/models/../../format", "absent", "b"] {
            assert!(beside_a_file(&|path| symlink(target, path).unwrap()).contains("outside its folder"), "{target}");
        }
        let fifo = |path: PathBuf| nix::unistd::mkfifo(&path, nix::sys::stat::Mode::S_IRWXU).unwrap();
        assert!(beside_a_file(&fifo).contains("special file"));
        assert!(beside_a_file(&|path| symlink(".", path).unwrap()).contains("link to a folder"));
        let reboot = |path: PathBuf| std::fs::write(path.parent().unwrap().with_extension("open"), "other").unwrap();
        assert!(beside_a_file(&reboot).contains("restarted"));
        assert!(take(|_| ()).unwrap_err().message.contains("no file"));
    }
}
