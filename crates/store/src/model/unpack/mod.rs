//! Unpacks verified archives into blobs. Every node gets the same files, since every node unpacks
//! the same bytes.
//!
//! Each archive is a *layer*, even if the source is a single tar or zip file. Unpacking takes these
//! steps:
//!
//! 1. `layer` reads each archive with `entries`. It records every entry in a `tree::Tree`, and
//!    stores the files that the filters select by their own names.
//! 2. The tree follows the links, and lists the model's files.
//! 3. A selected link may lead to a file that step 1 skipped. Its archive is then read again.
//!
//! The work blocks the calling thread, and nothing runs concurrently. Only blobs are written, and
//! the caller publishes them. After a crash, the archives are read again, and the entries that are
//! stored already are found by their fetch keys.

mod compression;
mod entries;
mod layer;
mod tree;

use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    io::Read,
};

use modelcache_manifest::{
    Archives, Error, Filter, Pin, Reason, RelPath, Result, Seal, SealedFile, Selection, Warning,
    quoted,
    weights::{self, Listed},
};
use tokio_util::sync::CancellationToken;

use self::{
    layer::FilesToStore,
    tree::{EntryId, LINK_WITH_ENTRIES_BELOW, ModelFile, Node, Replaced, Tree, relative_to},
};
use crate::{
    Store,
    blob::{Blob, Lease},
    space::{Footprint, Needs, Reservation},
};

/// The most bytes that are read of a safetensors index.
const MAX_INDEX_BYTES: u64 = 64 << 20;

pub struct Unpacked {
    /// The selected files of the archives, and the pinned files that are not archives.
    pub files: Vec<SealedFile>,
    pub warnings: Vec<Warning>,
    /// The entries that were stored.
    pub entries: Vec<Reservation>,
}

/// The archives of a pin, which are all stored.
#[derive(Clone, Copy)]
pub struct Unpacking<'a> {
    pub store: &'a Store,
    pub pin: &'a Pin,
    pub archives: &'a Archives,
    pub seal: &'a Seal,
    pub stop: &'a CancellationToken,
}

impl Unpacking<'_> {
    /// Stores the selected files as blobs, and adds them to the lease.
    pub fn unpack(self, lease: &Lease) -> Result<Unpacked> {
        unpack(Unpacker::new(self, Some(lease)))
    }

    /// Reads the archives and stores nothing, to learn what unpacking them needs.
    pub fn measure(self) -> Result<Needs> {
        let mut unpacker = Unpacker::new(self, None);
        let tree = unpacker.read_layers()?;
        let selected = select(unpacker.archived_files(&tree)?, &unpacker.filter)?;
        unpacker.read_link_targets(&selected)?;
        let plain_files = plain_files(self.seal, self.archives);
        let paths = selected.iter().map(|file| &file.path);
        Ok(Needs {
            files: unpacker.entries.into_values().collect(),
            revision: Footprint::of_revision(
                paths.chain(plain_files.iter().map(|file| &file.path)),
            ),
        })
    }
}

fn unpack(mut unpacker: Unpacker) -> Result<Unpacked> {
    let Unpacker {
        store,
        archives,
        seal,
        ..
    } = unpacker;
    let tree = unpacker.read_layers()?;
    let archived_files = unpacker.archived_files(&tree)?;
    let plain_files = plain_files(seal, archives);

    let mut listed = Listed::new();
    for file in &archived_files {
        listed.insert(file.name.clone(), unpacker.filter.list(&file.name)?);
    }
    for file in &plain_files {
        unpacker.filter.list(file.path.as_str())?;
        listed.insert(file.path.to_string(), true);
    }
    weights::check_numbered_shards(&listed)?;

    let selected = select(archived_files, &unpacker.filter)?;
    let mut files = unpacker.store_selected(selected)?;
    files.extend(plain_files);

    // The same file may be both in an archive and a layer of its own.
    let mut seen = BTreeSet::new();
    files.retain(|file| seen.insert((file.path.clone(), file.sha256)));

    RelPath::check_no_clashes(files.iter().map(|file| &file.path))?;
    RelPath::check_folder_count(files.iter().map(|file| &file.path))?;
    check_indexes(store, &listed, &files)?;
    if files.is_empty() {
        return Err(nothing_selected(archives));
    }

    Ok(Unpacked {
        files,
        warnings: filter_warnings(archives, &listed, &unpacker.filter),
        entries: unpacker.entries.into_values().collect(),
    })
}

/// Returns the folder of a layer that holds the model. It is empty if the entire layer does.
fn root_of(archives: &Archives, layer: usize) -> &str {
    archives.layers[layer]
        .root
        .as_ref()
        .map_or("", RelPath::as_str)
}

/// Whether a link to a folder is followed. Release 0.1.0 required the filters to select the link's
/// own name, and pins that are not revised keep that rule.
fn follows_folder_link(archives: &Archives, filter: &Filter, link: &str) -> Result<bool> {
    if archives.is_revised {
        Ok(!filter.excludes(link)?)
    } else {
        filter.selects(link)
    }
}

/// Returns the sealed files that are not archives.
fn plain_files(seal: &Seal, archives: &Archives) -> Vec<SealedFile> {
    let layers: BTreeSet<_> = archives.layers.iter().map(|layer| &layer.path).collect();
    seal.files
        .iter()
        .filter(|file| !layers.contains(&file.path))
        .cloned()
        .collect()
}

/// A file of the model, and the archive's entry that holds its bytes.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct SelectedFile {
    path: RelPath,
    entry: EntryId,
}

/// Returns the selected files, sorted by path. Fails if a selected name is not a usable file.
fn select(files: Vec<ModelFile>, filter: &Filter) -> Result<Vec<SelectedFile>> {
    let mut selected = Vec::new();
    for ModelFile { name, content } in files {
        if !filter.selects(&name)? {
            continue;
        }
        let path: RelPath = name.parse()?;
        let entry =
            content.map_err(|what| unsafe_archive(format!("{} is {what}", quoted(&name))))?;
        selected.push(SelectedFile { path, entry });
    }

    Pin::check_count(selected.len())?;
    selected.sort();
    Ok(selected)
}

/// Fails if a safetensors index names a shard that the filters have dropped.
fn check_indexes(store: &Store, listed: &Listed, files: &[SealedFile]) -> Result<()> {
    let indexes = weights::indexes_to_check(listed);
    for file in files {
        if !indexes.contains(&file.path.as_str()) {
            continue;
        }
        let blob = store.blobs().open(file.sha256)?;
        let mut content = Vec::new();
        let _ = blob.take(MAX_INDEX_BYTES).read_to_end(&mut content);
        weights::check_index(listed, file.path.as_str(), &content)?;
    }
    Ok(())
}

/// Warns about patterns that match nothing, and about filters that drop all the weights. Both
/// checks cover the files inside and outside the archives.
fn filter_warnings(archives: &Archives, listed: &Listed, filter: &Filter) -> Vec<Warning> {
    let mut unmatched = filter.unmatched();
    unmatched.retain(|pattern| archives.unmatched.contains(pattern));
    let dropped = filter
        .excluded_weights()
        .or(archives.excluded_weights.as_deref());
    Selection::warning_about(&unmatched)
        .into_iter()
        .chain(weights::all_excluded(listed, dropped))
        .collect()
}

fn unsafe_archive(what: String) -> Error {
    let message = format!("{what}; nothing was published; exclude it, or pack the model anew");
    Error::new(Reason::UnsafeArchive, message)
}

fn nothing_selected(archives: &Archives) -> Error {
    let is_image = archives.layers.iter().any(|layer| layer.root.is_some());
    let remedy = if is_image {
        "check the filters, and that the image has its model in /models"
    } else {
        "check the filters"
    };
    let message = format!("it holds no file that is selected; {remedy}");
    Error::new(Reason::NoFilesSelected, message)
}

/// The state of one pass over all archives.
struct Unpacker<'a> {
    store: &'a Store,
    pin: &'a Pin,
    archives: &'a Archives,
    filter: Filter<'a>,
    seal: &'a Seal,
    /// Without it, entries are only measured.
    lease: Option<&'a Lease>,
    stop: &'a CancellationToken,
    /// The blob of each entry that is stored so far.
    stored: HashMap<EntryId, Blob>,
    /// The space of each entry that is stored or measured so far.
    entries: HashMap<EntryId, Reservation>,
}

impl<'a> Unpacker<'a> {
    fn new(unpacking: Unpacking<'a>, lease: Option<&'a Lease>) -> Self {
        let Unpacking {
            store,
            pin,
            archives,
            seal,
            stop,
        } = unpacking;
        Self {
            store,
            pin,
            archives,
            filter: Filter::new(&archives.selection),
            seal,
            lease,
            stop,
            stored: HashMap::new(),
            entries: HashMap::new(),
        }
    }

    fn archived_files(&self, tree: &Tree) -> Result<Vec<ModelFile>> {
        let follows = |link: &str| {
            if self.stop.is_cancelled() {
                return Err(Error::stopped());
            }
            follows_folder_link(self.archives, &self.filter, link)
        };
        tree.files(|layer| root_of(self.archives, layer), &follows)
    }

    /// Whether the entry at `path` belongs to the model, and the filters select it by that name.
    fn is_selected(&self, layer: usize, path: &str) -> Result<bool> {
        match relative_to(root_of(self.archives, layer), path) {
            None | Some("") => Ok(false),
            Some(name) => self.filter.selects(name),
        }
    }

    /// Reads every layer into a tree, and stores the files that are selected by their own names.
    fn read_layers(&mut self) -> Result<Tree> {
        let archives = self.archives;
        let mut tree = Tree::default();
        for (index, archive) in archives.layers.iter().enumerate() {
            let outcome = layer::read(self, index, &mut tree, FilesToStore::Selected)?;
            self.stored.extend(outcome.stored);
            self.entries.extend(outcome.entries);
            if !archives.is_strict || self.lease.is_none() {
                continue;
            }

            // Only the format of container images defines that a later layer wins. In any other
            // artifact, layers that have the same path must agree on its content.
            match &archive.root {
                Some(root) => {
                    self.check_nothing_below_links(root.as_str(), &outcome.replaced, &tree)?
                }
                None => {
                    for earlier in &outcome.replaced {
                        self.check_same_content(earlier, &tree)?;
                    }
                }
            }
        }
        Ok(tree)
    }

    /// Refuses an image that has entries below one of the model's links, unless a folder's entry
    /// has replaced that link.
    fn check_nothing_below_links(
        &self,
        root: &str,
        replaced: &[Replaced],
        tree: &Tree,
    ) -> Result<()> {
        let mut links: Vec<&str> = replaced
            .iter()
            .filter(|earlier| earlier.node.is_link())
            .map(|earlier| earlier.path.as_str())
            .collect();
        if tree.get(root).is_some_and(Node::is_link) {
            links.push(root);
        }

        for link in links {
            let is_in_model = match relative_to(root, link) {
                Some(name) => name.is_empty() || !self.filter.excludes(name)?,
                None => false,
            };
            if is_in_model && tree.has_entries_below(link) {
                let what = format!("{} is {LINK_WITH_ENTRIES_BELOW}", quoted(link));
                return Err(unsafe_archive(what));
            }
        }
        Ok(())
    }

    /// Fails if a later layer has replaced a selected entry with different content.
    fn check_same_content(&self, earlier: &Replaced, tree: &Tree) -> Result<()> {
        let is_same = match (&earlier.node, tree.get(&earlier.path)) {
            (Node::File(old), Some(Node::File(new))) => {
                let old_blob = self.stored.get(old);
                old_blob.is_some() && old_blob == self.stored.get(new)
            }
            (old, new) => Some(old) == new,
        };
        if is_same || !self.is_selected(earlier.layer, &earlier.path)? {
            return Ok(());
        }

        let what = format!("two layers have other content at {}", quoted(&earlier.path));
        Err(unsafe_archive(what))
    }

    /// Reads an archive a second time, if a link leads to a file of it that was not selected by its
    /// own name.
    fn read_link_targets(&mut self, selected: &[SelectedFile]) -> Result<()> {
        let mut missing_by_layer = BTreeMap::<usize, BTreeSet<usize>>::new();
        for SelectedFile { entry, .. } in selected {
            if !self.entries.contains_key(entry) {
                missing_by_layer
                    .entry(entry.layer)
                    .or_default()
                    .insert(entry.number);
            }
        }

        for (index, numbers) in missing_by_layer {
            let mut unused_tree = Tree::default();
            let outcome = layer::read(
                self,
                index,
                &mut unused_tree,
                FilesToStore::Numbers(&numbers),
            )?;
            self.stored.extend(outcome.stored);
            self.entries.extend(outcome.entries);
        }

        Ok(())
    }

    /// Stores the selected files that have no blob yet, and returns the digests of all of them.
    fn store_selected(&mut self, selected: Vec<SelectedFile>) -> Result<Vec<SealedFile>> {
        self.read_link_targets(&selected)?;
        let mut files = Vec::new();
        for SelectedFile { path, entry } in selected {
            let Blob { size, sha256 } = self.stored[&entry];
            files.push(SealedFile { path, size, sha256 });
        }
        Ok(files)
    }
}
