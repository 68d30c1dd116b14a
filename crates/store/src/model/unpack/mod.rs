//! Turns verified archives into stored files. Every node gets the same, since it unpacks the same bytes. It blocks.

mod entries;
mod tree;

use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    io::{self, Read},
};

use modelcache_manifest::{
    Archives, Digest, Error, FetchKey, Origin, Pin, Reason, RelPath, Result, Seal, SealedFile, Selection, Warning, quoted,
    weights,
};
use tokio_util::sync::CancellationToken;

use self::{
    entries::{Entry, Kind, Reader},
    tree::{Content, DANGLING, Node, Place, Replaced, Tree, WRITTEN_THROUGH, below, join, split},
};
use crate::{Store, blob::{Import, Lease}};

/// Weights hardly compress, so an archive that grows more than this is no model.
const MAX_GROWTH: u64 = 50;
const FREE_BYTES: u64 = 256 << 20;
const MAX_INDEX_BYTES: u64 = 64 << 20;

pub struct Unpacked {
    /// What the archives hold, and the pinned files that are no archives.
    pub files: Vec<SealedFile>,
    pub warnings: Vec<Warning>,
}

struct Unpacker<'a> {
    store: &'a Store,
    pin: &'a Pin,
    archives: &'a Archives,
    seal: &'a Seal,
    lease: &'a Lease,
    stop: &'a CancellationToken,
    stored: HashMap<Place, (u64, Digest)>,
}

fn refused(what: String) -> Error {
    Error::new(Reason::UnsafeArchive, format!("{what}; nothing was published; exclude it, or pack the model anew"))
}

/// Stores the selected files of the pin's archives as blobs, and adds them to the lease.
pub fn unpack(
    store: &Store,
    pin: &Pin,
    archives: &Archives,
    seal: &Seal,
    lease: &Lease,
    stop: &CancellationToken,
) -> Result<Unpacked> {
    let selection = &archives.selection;
    let mut unpacker = Unpacker { store, pin, archives, seal, lease, stop, stored: HashMap::new() };
    let tree = unpacker.read_all()?;
    let follows = |link: &str| if archives.is_revised { !selection.excludes(link) } else { selection.selects(link) };
    let found = tree.files(|layer| root_of(archives, layer), &follows)?;

    let is_plain = |file: &&SealedFile| !archives.layers.iter().any(|layer| layer.path == file.path);
    let plain: Vec<_> = seal.files.iter().filter(is_plain).collect();
    let mut listed: weights::Listed = found.iter().map(|(name, _)| (name.clone(), selection.selects(name))).collect();
    listed.extend(plain.iter().map(|file| (file.path.to_string(), true)));
    weights::check_numbered_shards(&listed)?;

    let mut files = unpacker.store_all(choose(found, selection)?)?;
    files.extend(plain.into_iter().cloned());
    // A file may be both in an archive and a layer of its own.
    let mut seen = BTreeSet::new();
    files.retain(|file| seen.insert((file.path.clone(), file.sha256)));
    RelPath::check_apart(files.iter().map(|file| &file.path))?;
    check_indexes(store, &listed, &files)?;
    if files.is_empty() {
        let is_image = archives.layers.iter().any(|layer| layer.root.is_some());
        let remedy = if is_image {
            "check the filters, and that the image has its model in /models"
        } else {
            "check the filters"
        };
        return Err(Error::new(Reason::NoFilesSelected, format!("it holds no file that is selected; {remedy}")));
    }
    let mut unmatched = selection.unmatched(listed.keys().map(String::as_str));
    unmatched.retain(|pattern| archives.unmatched.contains(pattern));
    listed.extend(archives.excluded_weights.clone().map(|name| (name, false)));
    let warnings = Selection::warning_about(&unmatched).into_iter().chain(weights::all_excluded(&listed, selection));
    Ok(Unpacked { files, warnings: warnings.collect() })
}

fn root_of(archives: &Archives, layer: usize) -> &str {
    archives.layers[layer].root.as_ref().map_or("", RelPath::as_str)
}

/// Sorted by name.
fn choose(found: Vec<(String, Content)>, selection: &Selection) -> Result<Vec<(RelPath, Place)>> {
    let mut chosen = Vec::new();
    for (name, content) in found.into_iter().filter(|(name, _)| selection.selects(name)) {
        chosen.push((name.parse()?, content.map_err(|what| refused(format!("{} is {what}", quoted(&name))))?));
    }
    Pin::check_count(chosen.len())?;
    chosen.sort();
    Ok(chosen)
}

fn check_indexes(store: &Store, listed: &weights::Listed, files: &[SealedFile]) -> Result<()> {
    let in_doubt = weights::indexes_in_doubt(listed);
    for index in files.iter().filter(|file| in_doubt.contains(&file.path.as_str())) {
        let mut content = Vec::new();
        let _ = store.blobs().open(index.sha256)?.take(MAX_INDEX_BYTES).read_to_end(&mut content);
        weights::check_index(listed, index.path.as_str(), &content)?;
    }
    Ok(())
}

impl Unpacker<'_> {
    fn is_selected(&self, layer: usize, path: &str) -> bool {
        below(root_of(self.archives, layer), path)
            .is_some_and(|name| !name.is_empty() && self.archives.selection.selects(name))
    }

    /// Stores the files that are selected by their own names.
    fn read_all(&mut self) -> Result<Tree> {
        let mut tree = Tree::default();
        for layer in 0..self.archives.layers.len() {
            let replaced = self.read(layer, &mut tree, None)?;
            match &self.archives.layers[layer].root {
                _ if !self.archives.is_strict => {}
                // Only an image's format says that a later layer wins.
                None => replaced.iter().try_for_each(|earlier| self.check_same(earlier, &tree))?,
                Some(root) => self.check_links_stand(root.as_str(), &replaced, &tree)?,
            }
        }
        Ok(tree)
    }

    /// Refuses an image that has entries below a link of the model, with no entry for a folder in its place.
    fn check_links_stand(&self, root: &str, replaced: &[Replaced], tree: &Tree) -> Result<()> {
        let links = replaced.iter().filter(|it| matches!(it.node, Node::Link(_))).map(|it| it.path.as_str());
        let root_link = matches!(tree.get(root), Some(Node::Link(_))).then_some(root);
        let is_wanted = |link: &&str| {
            below(root, link).is_some_and(|name| name.is_empty() || !self.archives.selection.excludes(name))
        };
        match links.chain(root_link).filter(is_wanted).find(|link| tree.has_entries_below(link)) {
            Some(link) => Err(refused(format!("{} is {WRITTEN_THROUGH}", quoted(link)))),
            None => Ok(()),
        }
    }

    fn check_same(&self, earlier: &Replaced, tree: &Tree) -> Result<()> {
        let is_same = match (&earlier.node, tree.get(&earlier.path)) {
            (Node::File(a), Some(Node::File(b))) => self.stored.get(a).is_some_and(|it| Some(it) == self.stored.get(b)),
            (earlier, later) => Some(earlier) == later,
        };
        if is_same || !self.is_selected(earlier.layer, &earlier.path) {
            return Ok(());
        }
        Err(refused(format!("two layers have other content at {}", quoted(&earlier.path))))
    }

    /// A link may lead to a file that was not selected by its own name. Its archive is read once more.
    fn store_all(&mut self, chosen: Vec<(RelPath, Place)>) -> Result<Vec<SealedFile>> {
        let mut lacking = BTreeMap::<_, BTreeSet<_>>::new();
        for (_, (layer, number)) in chosen.iter().filter(|(_, place)| !self.stored.contains_key(place)) {
            lacking.entry(*layer).or_default().insert(*number);
        }
        for (layer, numbers) in lacking {
            self.read(layer, &mut Tree::default(), Some(&numbers))?;
        }
        let sealed = |(path, place)| {
            let (size, sha256) = self.stored[&place];
            SealedFile { path, size, sha256 }
        };
        Ok(chosen.into_iter().map(sealed).collect())
    }

    /// Notes every entry in `tree`. It stores the files with these `numbers`, or else the selected ones.
    fn read(&mut self, layer: usize, tree: &mut Tree, numbers: Option<&BTreeSet<usize>>) -> Result<Vec<Replaced>> {
        let archive = &self.archives.layers[layer];
        let index = self.pin.files().iter().position(|file| file.path == archive.path).unwrap_or_default();
        let sealed = &self.seal.files[index];
        let is_layer = matches!(self.pin.origin(), Origin::Image { archives: Some(_), .. });
        let about = if is_layer {
            format!("the layer sha256:{}", sealed.sha256.prefix(12))
        } else {
            quoted(archive.path.as_str())
        };
        let stop = self.stop;
        let damaged = |error: io::Error| match stop.is_cancelled() {
            true => Error::stopped(),
            false => refused(format!("{about} cannot be unpacked ({})", quoted(&error.to_string()))),
        };
        let limit =
            sealed.size.saturating_mul(MAX_GROWTH).saturating_add(FREE_BYTES / self.archives.layers.len() as u64);
        let blob = self.store.blobs().open(sealed.sha256)?;
        let origin = self.pin.origin().to_string();
        let folder = archive.folder.as_ref().map_or("", RelPath::as_str);

        let mut replaced = Vec::new();
        let mut count = 0;
        let mut visit = |Entry { name, kind, content }: Entry| {
            let number = count;
            count += 1;
            let text = |bytes: &[u8]| String::from_utf8_lossy(bytes).into_owned();
            let path = join(folder, &text(&name))
                .ok_or_else(|| refused(format!("{about} has the path {}", quoted(&text(&name)))))?;
            let (parent, base) = split(&path);
            if let Some(hidden) = base.strip_prefix(".wh.").filter(|_| archive.root.is_some()) {
                let hidden = if hidden == ".wh..opq" { Some(parent.into()) } else { join(parent, hidden) };
                hidden.inspect(|hidden| drop(tree.hide(layer, hidden)));
                return Ok(());
            }
            let node = match kind {
                Kind::Folder => {
                    let link = tree.put_folder(layer, &path);
                    replaced.extend(link.filter(|_| archive.root.is_none()));
                    return Ok(());
                }
                _ if self.archives.is_strict && str::from_utf8(&name).is_err() => {
                    Node::Other("a file whose name is not UTF-8")
                }
                Kind::File(size) => {
                    if numbers.map_or_else(|| self.is_selected(layer, &path), |numbers| numbers.contains(&number)) {
                        let key = Digest::of_fields([format!("{} {number} {size:?}", sealed.sha256)]);
                        let import = Import { key: FetchKey(key), size, origin: &origin, path: &archive.path, read_error: &damaged };
let stored = self.store.blobs().import(import, content, self.lease)?;
                        self.stored.insert((layer, number), (stored.size, stored.sha256));
                    }
                    Node::File((layer, number))
                }
                Kind::Symlink(target) => Node::Link(text(&target)),
                // A hard link keeps the content that its target has now, whatever becomes of that name.
                Kind::HardLink(target) => {
                    match join(folder, &text(&target)).and_then(|it| Some((tree.get(&it)?, it))) {
                        // Release 0.1.0 read its target from the first folder, and the kernel does from the second.
                        Some((Node::Link(to), first)) if !to.starts_with('/') && split(&first).0 != parent => {
                            Node::Other("a hard link to a relative link in another folder")
                        }
                        Some((node, _)) => node.clone(),
                        None => Node::Other(DANGLING),
                    }
                }
                Kind::Other(what) => Node::Other(what),
            };
            replaced.extend(tree.put(layer, path, node)?);
            Ok(())
        };
        let reader = Reader { limit, checks_end: !is_layer, stop, damaged: &damaged };
        match &archive.file {
            Some(name) => reader.file(blob, name.as_str(), &mut visit)?,
            None => reader.archive(blob, &mut visit)?,
        }
        Ok(replaced)
    }
}
