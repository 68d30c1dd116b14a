//! Makes one pass over one archive: records its entries in the tree, and stores files as blobs.

use std::{
    collections::{BTreeSet, HashMap},
    io::{self, Read},
};

use modelcache_manifest::{
    Archive, Digest, Error, FetchKey, MAX_FILES, Origin, Pin, RelPath, Result, quoted,
};

use super::{
    Unpacker,
    entries::{Entry, Kind, Reader},
    tree::{DANGLING_LINK, EntryId, Node, Replaced, Tree, join, split},
    unsafe_archive,
};
use crate::{
    blob::{Blob, Import},
    space::{Needs, Reservation},
};

/// An archive may unpack to this many times its size. Weights hardly compress, so an archive that
/// grows more is not a model.
const MAX_GROWTH: u64 = 50;
/// The bytes that are allowed in addition to [`MAX_GROWTH`]. The layers get equal parts of them.
const EXTRA_BYTES: u64 = 256 << 20;

/// The most entries that are stored. It is above the limit of a model's files, since a later layer
/// may replace those of an earlier one.
const MAX_STORED_ENTRIES: usize = MAX_FILES + MAX_FILES / 10;
/// The budget is checked once for this many entries, since small ones reserve nothing.
const ENTRIES_PER_BUDGET_CHECK: usize = 64;
/// The longest name of an entry. Linux allows no longer path.
const MAX_NAME_BYTES: usize = 4096;
/// In an image, an entry named `.wh.<name>` is a *whiteout*. It deletes `<name>` of lower layers.
const WHITEOUT_PREFIX: &str = ".wh.";
/// A whiteout with this `<name>` deletes everything that lower layers have in its folder.
const OPAQUE_WHITEOUT: &str = ".wh..opq";

#[derive(Clone, Copy)]
pub(super) enum FilesToStore<'a> {
    /// The files that the filters select by their own names.
    Selected,
    /// The files at these positions in the archive.
    Numbers(&'a BTreeSet<usize>),
}

#[derive(Default)]
pub(super) struct Outcome {
    /// The blob of each entry that the pass has stored.
    pub stored: HashMap<EntryId, Blob>,
    /// The space of each entry that the pass has stored or measured.
    pub entries: HashMap<EntryId, Reservation>,
    /// The entries of lower layers that this layer has replaced.
    pub replaced: Vec<Replaced>,
}

/// Whether a read has failed, as opposed to the bytes being wrong. A damaged zip can cause a seek
/// that the system calls invalid.
fn is_from_system(error: &io::Error) -> bool {
    let first: &dyn std::error::Error = error;
    std::iter::successors(Some(first), |error| error.source())
        .filter_map(|cause| cause.downcast_ref::<io::Error>())
        .any(|cause| cause.raw_os_error().is_some() && cause.kind() != io::ErrorKind::InvalidInput)
}

/// Records every entry of a layer in `tree`, and stores the files that `to_store` names.
pub(super) fn read(
    unpacker: &Unpacker,
    layer: usize,
    tree: &mut Tree,
    to_store: FilesToStore,
) -> Result<Outcome> {
    let pin = unpacker.pin;
    let stop = unpacker.stop;
    let archive = &unpacker.archives.layers[layer];
    let pin_index = pin
        .files()
        .binary_search_by_key(&&archive.path, |file| &file.path)
        .unwrap_or_default();
    let sealed = &unpacker.seal.files[pin_index];

    let is_oci_layer = matches!(
        pin.origin(),
        Origin::Image {
            archives: Some(_),
            ..
        }
    );
    let description = if is_oci_layer {
        format!("the layer sha256:{}", sealed.sha256.prefix(12))
    } else {
        quoted(archive.path.as_str())
    };
    let read_error = |error: io::Error| {
        if stop.is_cancelled() {
            return Error::stopped();
        }
        let cause = quoted(&error.to_string());
        if is_from_system(&error) {
            let message = format!("{description} cannot be read ({cause}); check the node's disk");
            return Error::new(modelcache_manifest::Reason::CacheUnusable, message);
        }
        unsafe_archive(format!("{description} cannot be unpacked ({cause})"))
    };

    let extra_bytes = EXTRA_BYTES / unpacker.archives.layers.len() as u64;
    let reader = Reader {
        limit: sealed
            .size
            .saturating_mul(MAX_GROWTH)
            .saturating_add(extra_bytes),
        checks_end: !is_oci_layer,
        stop,
        read_error: &read_error,
    };
    let mut pass = Pass {
        unpacker,
        layer,
        archive,
        archive_sha256: sealed.sha256,
        description: &description,
        origin: pin.origin().to_string(),
        read_error: &read_error,
        to_store,
        tree,
        entries_seen: 0,
        outcome: Outcome::default(),
    };

    let blob = unpacker.store.blobs().open(sealed.sha256)?;
    let mut visit = |entry: Entry| pass.visit(entry);
    match &archive.file {
        Some(name) => reader.read_compressed_file(blob, name.as_str(), &mut visit)?,
        None => reader.read_archive(blob, &mut visit)?,
    }
    Ok(pass.outcome)
}

/// The state of one call of [`read`].
struct Pass<'a> {
    unpacker: &'a Unpacker<'a>,
    layer: usize,
    archive: &'a Archive,
    archive_sha256: Digest,
    /// How messages refer to the archive.
    description: &'a str,
    /// The origin to record as the provenance of each blob.
    origin: String,
    read_error: &'a dyn Fn(io::Error) -> Error,
    to_store: FilesToStore<'a>,
    tree: &'a mut Tree,
    entries_seen: usize,
    outcome: Outcome,
}

impl Pass<'_> {
    fn visit(&mut self, entry: Entry) -> Result<()> {
        let Entry {
            name,
            kind,
            content,
        } = entry;
        let id = EntryId {
            layer: self.layer,
            number: self.entries_seen,
        };
        self.entries_seen += 1;

        let path = self.path_of(&name).filter(|_| name.len() <= MAX_NAME_BYTES);
        let Some(path) = path else {
            let name = quoted(&String::from_utf8_lossy(&name));
            return Err(unsafe_archive(format!(
                "{} has the path {name}",
                self.description
            )));
        };
        let (folder, base_name) = split(&path);
        if self.is_image_layer()
            && let Some(deleted) = base_name.strip_prefix(WHITEOUT_PREFIX)
        {
            self.tree.count_entry(&path)?;
            self.apply_whiteout(folder, deleted);
            return Ok(());
        }

        let node = match kind {
            Kind::Folder => {
                self.tree.count_entry(&path)?;
                self.add_folder(&path);
                return Ok(());
            }
            _ if self.unpacker.archives.is_strict && str::from_utf8(&name).is_err() => {
                Node::Unsupported("a file whose name is not UTF-8")
            }
            Kind::File { size } => {
                if self.should_store(id, &path)? {
                    self.store_file(id, size, content)?;
                }
                Node::File(id)
            }
            Kind::Symlink { target } => Node::Link(String::from_utf8_lossy(&target).into_owned()),
            Kind::HardLink { target } => self.hard_link_node(folder, &target),
            Kind::Unsupported(what) => Node::Unsupported(what),
        };

        let replaced = self.tree.insert(self.layer, path, node)?;
        self.outcome.replaced.extend(replaced);
        Ok(())
    }

    fn is_image_layer(&self) -> bool {
        self.archive.root.is_some()
    }

    /// Converts a name in the archive to a path in the tree. Returns `None` if it contains `..`.
    fn path_of(&self, name: &[u8]) -> Option<String> {
        let folder = self.archive.folder.as_ref().map_or("", RelPath::as_str);
        join(folder, &String::from_utf8_lossy(name))
    }

    fn apply_whiteout(&mut self, folder: &str, deleted: &str) {
        if deleted == OPAQUE_WHITEOUT {
            self.tree.remove_lower(self.layer, folder);
        } else if let Some(path) = join(folder, deleted) {
            self.tree.remove_lower(self.layer, &path);
        }
    }

    /// An image may replace a lower layer's link with a folder, so that case is not reported.
    fn add_folder(&mut self, path: &str) {
        let replaced_link = self.tree.insert_folder(self.layer, path);
        if !self.is_image_layer() {
            self.outcome.replaced.extend(replaced_link);
        }
    }

    fn should_store(&self, id: EntryId, path: &str) -> Result<bool> {
        match self.to_store {
            FilesToStore::Selected => self.unpacker.is_selected(id.layer, path),
            FilesToStore::Numbers(numbers) => Ok(numbers.contains(&id.number)),
        }
    }

    fn store_file(&mut self, id: EntryId, size: Option<u64>, mut content: impl Read) -> Result<()> {
        let count = self.unpacker.entries.len() + self.outcome.entries.len() + 1;
        if count > MAX_STORED_ENTRIES {
            Pin::check_count(count)?;
        }
        let number = id.number;
        let key = FetchKey(Digest::of_fields([format!(
            "{} {number} {size:?}",
            self.archive_sha256
        )]));
        let Some(lease) = self.unpacker.lease else {
            let size = io::copy(&mut content, &mut io::sink()).map_err(self.read_error)?;
            self.outcome.entries.insert(id, Reservation { key, size });
            return Ok(());
        };

        let store = self.unpacker.store;
        if count.is_multiple_of(ENTRIES_PER_BUDGET_CHECK) {
            store
                .space()
                .check(&Needs::of_files([Reservation { key, size: 0 }]))?;
        }
        let import = Import {
            key,
            size,
            origin: &self.origin,
            path: &self.archive.path,
            read_error: self.read_error,
        };
        let blob = store.blobs().import(import, content, lease)?;
        self.outcome.stored.insert(id, blob);
        self.outcome.entries.insert(
            id,
            Reservation {
                key,
                size: blob.size,
            },
        );
        Ok(())
    }

    /// Returns the node for a hard link in `folder`. It is a copy of the target's node, because a
    /// hard link keeps its content even if the target's name is replaced later.
    fn hard_link_node(&self, folder: &str, target: &[u8]) -> Node {
        let Some(target_path) = self.path_of(target) else {
            return Node::Unsupported(DANGLING_LINK);
        };
        let (target_folder, _) = split(&target_path);

        match self.tree.get(&target_path) {
            // This case is ambiguous. Release 0.1.0 resolved the symlink from the symlink's own
            // folder, but the kernel resolves it from the hard link's folder.
            Some(Node::Link(link_target))
                if !link_target.starts_with('/') && target_folder != folder =>
            {
                Node::Unsupported("a hard link to a relative link in another folder")
            }
            Some(node) => node.clone(),
            None => Node::Unsupported(DANGLING_LINK),
        }
    }
}
