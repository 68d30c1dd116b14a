//! Turns verified tar layers into stored files. Every node gets the same, since it unpacks the same bytes. It blocks.

mod tree;

use std::{
    cell::Cell,
    collections::{BTreeMap, HashMap},
    io::{self, BufRead, BufReader, Read},
};

use modelcache_manifest::{
    Archives, Digest, Pin, Problem, Reason, RelPath, Result, Seal, SealedFile, human, quoted, weights,
};
use tar::EntryType;
use tokio_util::sync::CancellationToken;

use self::tree::{Node, Place, Tree, join, refused, split};
use crate::store::Store;

/// Weights hardly compress, so a layer that grows more than this is no model.
const MAX_GROWTH: u64 = 50;
const FREE_BYTES: u64 = 256 << 20;
/// A long name is read into memory.
const MAX_HEADER_BYTES: u64 = 1 << 20;
const MAX_INDEX_BYTES: u64 = 64 << 20;

/// Fails once more has been read than `left` allows.
struct Metered<'a> {
    inner: Box<dyn Read>,
    left: &'a Cell<u64>,
    stop: &'a CancellationToken,
}

impl Read for Metered<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.inner.read(buffer)?;
        let left = self.left.get().checked_sub(count as u64).filter(|_| !self.stop.is_cancelled());
        self.left.set(left.ok_or_else(|| io::Error::other("a header is too long, or the work was stopped"))?);
        Ok(count)
    }
}

struct Unpacker<'a> {
    store: &'a Store,
    pin: &'a Pin,
    archives: &'a Archives,
    seal: &'a Seal,
    stop: &'a CancellationToken,
    stored: HashMap<Place, (u64, Digest)>,
}

/// The model's files: what the archives hold, and the pinned files that are no archives.
pub fn unpack(store: &Store, pin: &Pin, seal: &Seal, stop: &CancellationToken) -> Result<Option<Vec<SealedFile>>> {
    let Some(archives) = pin.archives() else { return Ok(None) };
    let mut it = Unpacker { store, pin, archives, seal, stop, stored: HashMap::new() };
    let mut tree = Tree::default();
    for layer in 0..archives.layers.len() {
        it.read(layer, &mut tree, |path, _| {
            in_model(archives, layer, path).is_some_and(|path| archives.selection.selects(path))
        })?;
    }

    let listed = || tree.paths().filter_map(|(path, layer)| Some((path, in_model(archives, layer, path)?)));
    let is_plain = |file: &&SealedFile| !archives.layers.iter().any(|layer| layer.path == file.path);
    let plain = seal.files.iter().filter(is_plain);
    let mut offered: weights::Listed =
        listed().map(|(_, name)| (name.into(), archives.selection.selects(name))).collect();
    offered.extend(plain.clone().map(|file| (file.path.to_string(), true)));
    weights::check_numbered_shards(&offered)?;
    let chosen = listed().filter(|(_, name)| archives.selection.selects(name));
    let chosen = chosen
        .map(|(path, name)| Ok((name.parse()?, tree.content(path)?)))
        .collect::<Result<BTreeMap<RelPath, _>>>()?;
    Pin::check_count(chosen.len())?;
    // A link may name a file that was itself left out.
    let lacking: std::collections::BTreeSet<_> =
        chosen.values().filter(|place| !it.stored.contains_key(place)).copied().collect();
    for layer in (0..archives.layers.len()).filter(|layer| lacking.iter().any(|place| place.0 == *layer)) {
        it.read(layer, &mut Tree::default(), |_, place| lacking.contains(&place))?;
    }

    let unpacked = chosen.into_iter().map(|(path, place)| SealedFile {
        path,
        size: it.stored[&place].0,
        sha256: it.stored[&place].1,
    });
    let files: Vec<_> = unpacked.chain(plain.cloned()).collect();
    RelPath::check_apart(files.iter().map(|file| &file.path))?;
    let in_doubt = weights::indexes_in_doubt(&offered);
    for index in files.iter().filter(|file| in_doubt.contains(&file.path.as_str())) {
        let mut content = Vec::new();
        let _ = store.open_blob(index.sha256)?.take(MAX_INDEX_BYTES).read_to_end(&mut content);
        weights::check_index(&offered, index.path.as_str(), &content)?;
    }
    if files.is_empty() {
        let message =
            "the layers have no file that is selected; check the filters, and that an image has its model in /models";
        return Err(Problem::new(Reason::NoFilesSelected, message));
    }
    Ok(Some(files))
}

fn in_model<'a>(archives: &Archives, layer: usize, path: &'a str) -> Option<&'a str> {
    archives.layers[layer].root.as_ref().map_or(Some(path), |root| path.strip_prefix(root.as_str())?.strip_prefix('/'))
}

/// By its first bytes, since tools do not all label their layers rightly.
fn decompressed(file: std::fs::File) -> io::Result<Box<dyn Read>> {
    let mut file = BufReader::with_capacity(256 << 10, file);
    Ok(match file.fill_buf()? {
        [0x1f, 0x8b, ..] => Box::new(flate2::bufread::MultiGzDecoder::new(file)),
        [0x28, 0xb5, 0x2f, 0xfd, ..] => Box::new(zstd::Decoder::with_buffer(file)?),
        _ => Box::new(file),
    })
}

impl Unpacker<'_> {
    /// Notes every entry in `tree`, and stores the files that are `wanted`.
    fn read(&mut self, layer: usize, tree: &mut Tree, wanted: impl Fn(&str, Place) -> bool) -> Result<()> {
        let archive = &self.archives.layers[layer];
        let index = self.pin.files().iter().position(|file| file.path == archive.path).unwrap_or_default();
        let (sealed, fetch_key) = (&self.seal.files[index], self.pin.fetch_key(&self.pin.files()[index]));
        let about = format!("the layer sha256:{}", sealed.sha256.prefix(12));
        let stop = self.stop;
        let damaged = |error: io::Error| match stop.is_cancelled() {
            true => crate::transfer::stopped(),
            false => refused(format!("{about} cannot be unpacked ({})", quoted(&error.to_string()))),
        };
        let free_bytes = FREE_BYTES / self.archives.layers.len() as u64;
        let (left, most) =
            (Cell::new(MAX_HEADER_BYTES), sealed.size.saturating_mul(MAX_GROWTH).saturating_add(free_bytes));
        let inner = decompressed(self.store.open_blob(sealed.sha256)?).map_err(damaged)?;

        for (number, entry) in
            tar::Archive::new(Metered { inner, left: &left, stop: self.stop }).entries().map_err(damaged)?.enumerate()
        {
            let mut entry = entry.map_err(damaged)?;
            let (place, size) = ((layer, number), entry.size());
            if entry.raw_file_position().saturating_add(size) > most {
                return Err(refused(format!(
                    "{about} unpacks to more than {}, which is the limit for its size",
                    human(most)
                )));
            }
            let is_sparse = |it: tar::PaxExtension| it.key_bytes().starts_with(b"GNU.sparse.");
            let is_sparse = entry.header().entry_type() != EntryType::XGlobalHeader
                && entry.pax_extensions().map_err(damaged)?.into_iter().flatten().flatten().any(is_sparse);
            let text = |bytes: &[u8]| String::from_utf8_lossy(bytes).into_owned();
            let name = text(&entry.path_bytes());
            let path = join("", &name).filter(|_| !name.split('/').any(|part| part == ".."));
            let path = path.ok_or_else(|| refused(format!("{about} has the path {}", quoted(&name))))?;
            let ((folder, base), target) = (split(&path), text(&entry.link_name_bytes().unwrap_or_default()));
            left.set(size.saturating_add(MAX_HEADER_BYTES));
            match (base.strip_prefix(".wh.").filter(|_| archive.root.is_some()), entry.header().entry_type()) {
                (Some(".wh..opq"), _) => tree.hide(layer, folder),
                (Some(hidden), _) => tree.hide(layer, &join(folder, hidden).unwrap_or_default()),
                (_, kind) if is_sparse || kind == EntryType::GNUSparse => {
                    return Err(refused(format!("{} is a sparse file", quoted(&path))));
                }
                (_, EntryType::Directory | EntryType::XGlobalHeader) => {}
                (_, EntryType::Regular | EntryType::Continuous) => {
                    if wanted(&path, place) {
                        let key = Digest::of_fields([fetch_key.to_string(), number.to_string()]);
                        let sha256 = self.store.absorb(
                            key,
                            size,
                            &mut entry,
                            (&self.pin.origin().to_string(), &archive.path),
                            damaged,
                        )?;
                        self.stored.insert(place, (size, sha256));
                    }
                    tree.put(layer, path, Node::File(place))?;
                }
                (_, EntryType::Symlink) => tree.put(layer, path.clone(), Node::Link(join(folder, &target)))?,
                // A hard link keeps the content that its target has now, whatever becomes of that name.
                (_, EntryType::Link) => {
                    let node = join("", &target).and_then(|target| tree.get(&target).cloned());
                    tree.put(layer, path, node.unwrap_or(Node::Link(None)))?;
                }
                _ => tree.put(layer, path, Node::Special)?,
            }
            io::copy(&mut entry, &mut io::sink()).map_err(damaged)?;
            left.set(MAX_HEADER_BYTES);
        }
        Ok(())
    }
}
