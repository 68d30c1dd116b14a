//! A writer's staging folder: opening it, and checking and storing what was left there.
//!
//! Files are linked into the store and not moved, so the folder stays whole until its revision is published.

use std::{
    collections::HashSet,
    fs::{self, File, Permissions},
    os::unix::fs::{MetadataExt, OpenOptionsExt, PermissionsExt},
    path::{Path, PathBuf},
};

use modelcache_manifest::{
    Error, Identity, Name, Pin, Reason, RelPath, Result, Seal, SealedFile, WRITER_FOLDER, Warning, quoted, weights,
};

use super::{
    Activity, Provenance, Store, blobs,
    disk::{self, Doing},
    pieces,
};

/// What the Hub's client keeps beside its downloads. It has dates in it, so two runs would never agree.
const CLIENT_NOTES: &str = ".cache/huggingface/";

fn unusable(what: String) -> Error {
    Error::new(Reason::WriterOutputUnusable, format!("{what}; nothing was published; mend the writer"))
}

/// A writer syncs nothing, so after a power cut its files may be short with no sign of it.
fn boot_id() -> String {
    fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap_or_default()
}

/// Visits all that is no folder, and follows no link. `unlocks` undoes what the writer's modes would forbid.
fn walk(root: &Path, unlocks: bool, mut visit: impl FnMut(&Path, &fs::Metadata) -> Result<()>) -> Result<()> {
    let mut pending = vec![root.to_owned()];
    while let Some(path) = pending.pop() {
        match disk::absent_is_none(path.symlink_metadata()).doing("read", &path)? {
            Some(found) if found.is_dir() => {
                if unlocks {
                    let _ = fs::set_permissions(&path, Permissions::from_mode(0o755));
                }
                // A running writer may have locked it for now.
                pending.extend(disk::entries(&path).or_else(|it| if unlocks { Err(it) } else { Ok(Vec::new()) })?);
            }
            Some(found) => visit(&path, &found)?,
            None => {}
        }
    }
    Ok(())
}

/// The length of all that is below `folder`. A file with several names counts once.
pub(super) fn bytes_in(folder: &Path, counts: impl Fn(&fs::Metadata) -> bool) -> u64 {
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
    let target = match fs::read_link(path) {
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

struct Output {
    /// The selected ones, sorted, each with where its content is.
    files: Vec<(RelPath, PathBuf)>,
    warnings: Vec<Warning>,
}

fn list(root: &Path, identity: &Identity) -> Result<Output> {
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
        _ => Ok(Output { files, warnings: weights::filter_warnings(&listed, &identity.selection) }),
    }
}

impl Store {
    fn is_open(&self, run: &Name) -> bool {
        fs::read_to_string(self.layout.run_marker(run)).is_ok_and(|boot| boot == boot_id())
    }

    /// Makes the run's folder, unless it is open already.
    pub fn open_run(&self, run: &Name) -> Result<()> {
        if self.is_open(run) {
            return Ok(());
        }
        let _activity = self.begin()?;
        let marker = self.layout.run_marker(run);
        self.close_run(run)?;
        disk::create_folder(&self.layout.run(run))?;
        fs::write(&marker, boot_id()).doing("write", &marker)
    }

    pub fn bytes_written(&self, run: &Name) -> u64 {
        bytes_in(&self.layout.run(run), |_| true)
    }

    /// Frees the space of a run that has failed, while its writer may still have the files open.
    pub fn empty_run(&self, run: &Name) {
        let _ = disk::remove(&self.layout.run_marker(run));
        let folder = self.layout.run(run);
        let flags = nix::libc::O_NOFOLLOW | nix::libc::O_NONBLOCK;
        let _ = walk(&folder, true, |path, found| {
            // A stamped file may be in the store. The writer may also have put a link in the way since we looked.
            let file = File::options().write(true).custom_flags(flags).open(path).ok();
            let is_seen = |file: &File| {
                file.metadata().is_ok_and(|it| it.ino() == found.ino() && it.is_file() && !blobs::is_stamped(&it))
            };
            file.filter(is_seen).inspect(|file| drop(file.set_len(0)));
            Ok(())
        });
    }

    /// The marker goes first, so a folder that is half removed never passes for a writer's output.
    pub fn close_run(&self, run: &Name) -> Result<()> {
        disk::remove(&self.layout.run_marker(run))?;
        walk(&self.layout.run(run), true, |_, _| Ok(()))?;
        disk::remove(&self.layout.run(run))
    }

    /// Returns the runs that it has closed.
    pub fn close_runs_except(&self, kept: &[Name]) -> Result<Vec<Name>> {
        let entries = disk::entries(&self.layout.runs())?;
        let runs: HashSet<Name> = entries.iter().filter_map(|path| path.file_stem()?.to_str()?.parse().ok()).collect();
        runs.into_iter().filter(|run| !kept.contains(run)).map(|run| self.close_run(&run).map(|()| run)).collect()
    }

    /// Checks, hashes and stores what the writer has left.
    pub fn take_written(
        &self,
        _: &Activity,
        run: &Name,
        pin: &Pin,
        identity: &Identity,
    ) -> Result<(Seal, Vec<Warning>)> {
        if !self.is_open(run) {
            let message = "the node restarted or lost its disk after the writer began, so its files cannot be trusted";
            return Err(Error::new(Reason::WriterFailed, message));
        }
        let root = self.layout.run(run).canonicalize().doing("find", &self.layout.run(run))?;
        let Output { files, warnings } = list(&root, identity)?;
        let mut hashed = Vec::new();
        for (path, content) in &files {
            fs::set_permissions(content, Permissions::from_mode(0o444)).doing("protect", content)?;
            let file = File::open(content).doing("open", content)?;
            let mut table = Vec::new();
            let found = pieces::hash(&file, |link| table.extend(link.to_bytes()));
            if file.metadata().doing("read", content)?.len() != found.size {
                return Err(unusable(format!("the writer's {path} cannot be read to its end")));
            }
            hashed.push((SealedFile { path: path.clone(), size: found.size, sha256: found.sha256 }, table));
        }
        let seal = Seal { files: hashed.iter().map(|(file, _)| file.clone()).collect() };
        if let Some(expected) = identity.sha256.filter(|it| seal.files.iter().any(|file| file.sha256 != *it)) {
            let message = format!("the writer's files are not the one with SHA-256 {expected}; nothing was published");
            return Err(Error::new(Reason::DigestMismatch, message));
        }
        let pin = pin.clone().with_files_of(&seal)?;
        for (((sealed, table), (_, content)), pinned) in hashed.iter().zip(&files).zip(pin.files()) {
            self.keep_written(sealed, table, content)?;
            let provenance = Provenance::now(sealed.sha256, sealed.size, pin.origin().to_string(), sealed.path.clone());
            self.try_claim(pin.fetch_key(pinned).0)?.map_or(Ok(()), |claim| claim.record(&provenance))?;
        }
        Ok((seal, warnings))
    }

    fn keep_written(&self, sealed: &SealedFile, table: &[u8], content: &Path) -> Result<()> {
        let blob = self.layout.blob(sealed.sha256);
        let scratch = self.layout.scratch();
        if blobs::is_intact(&blob, sealed.size, sealed.sha256) {
            return Ok(());
        }
        if !table.is_empty() {
            disk::replace(&self.layout.table(sealed.sha256), table, &self.layout.scratch())?;
        }
        File::open(content)
            .and_then(|file| blobs::stamp(&file).and_then(|()| file.sync_all()))
            .doing("sync", content)?;
        fs::hard_link(content, &scratch).and_then(|()| fs::rename(&scratch, &blob)).doing("write", &blob)
    }
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::symlink;

    use modelcache_manifest::{Digest, Origin, Request};

    use super::*;
    use crate::store::Budget;

    fn take(write: impl FnOnce(&Path)) -> Result<Vec<(String, Digest)>> {
        let folder = tempfile::tempdir().unwrap();
        let run = "run".parse().unwrap();
        let store = Store::open(folder.path(), Budget::UNLIMITED).unwrap();
        store.open_run(&run).unwrap();
        write(&store.layout.run(&run));
        let pin = Pin::new(Origin::Writer { name: run.clone(), id: "1".into() }, Vec::new()).unwrap();
        let identity = Request::parse("o/m", &[], &["*.log".into()], "").unwrap().identity();
        let seal = store.take_written(&store.begin().unwrap(), &run, &pin, &identity);
        assert_eq!(disk::entries(&store.layout.blobs()).unwrap().is_empty(), seal.is_err());
        store.close_runs_except(&[]).unwrap();
        assert_eq!(disk::entries(&store.layout.runs()).unwrap(), Vec::<std::path::PathBuf>::new());
        Ok(seal?.0.files.iter().map(|file| (file.path.to_string(), file.sha256)).collect())
    }

    #[test]
    fn links_inside_the_folder_become_files_and_filters_apply() {
        let taken = take(|root| {
            fs::create_dir_all(root.join(CLIENT_NOTES)).unwrap();
            ["w", "run.log", ".cache/huggingface/notes"].iter().for_each(|it| fs::write(root.join(it), "x").unwrap());
            symlink("../w", root.join(".cache/relative")).unwrap();
            symlink("/mnt/models/w", root.join("absolute")).unwrap();
            fs::set_permissions(root.join(".cache"), Permissions::from_mode(0o000)).unwrap();
        });
        assert_eq!(taken.unwrap(), [".cache/relative", "absolute", "w"].map(|name| (name.to_owned(), Digest::of("x"))));
    }

    #[test]
    fn what_is_no_model_is_refused_and_nothing_of_it_is_stored() {
        let beside_a_file = |write: &dyn Fn(PathBuf)| {
            let taken = take(|root| {
                fs::write(root.join("a"), "x").unwrap();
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
        let reboot = |path: PathBuf| fs::write(path.parent().unwrap().with_extension("open"), "other").unwrap();
        assert!(beside_a_file(&reboot).contains("restarted"));
        assert!(take(|_| ()).unwrap_err().message.contains("no file"));
    }
}
