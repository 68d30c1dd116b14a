//! Random faults on three nodes, with the design's guarantees checked after each. Set CHAOS_SEED
//! and CHAOS_STEPS for other runs. The seed fixes the faults, but not their timing.

use std::{
    collections::{BTreeMap, BTreeSet},
    fs::{self, File},
    io::{Read, Write},
    net::TcpStream,
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
};

use crate::harness::{registry::tar, *};

const WEIGHTS: &str = "model.safetensors";
const MODELS: usize = 7;
/// The most models that are assigned at once. More would not fit on a node's disk together.
const MOST_ASSIGNED: usize = 3;

struct Node<'a> {
    daemon: Server<'a>,
    disk: Disk<'a>,
    /// The relays to the control plane and from peers, in that order.
    wires: [Wire; 2],
    readers: BTreeMap<usize, (PathBuf, File)>,
    idle_connections: Vec<TcpStream>,
}

impl Node<'_> {
    fn hit(&self, model: usize) -> Option<PathBuf> {
        let mut stream = TcpStream::connect(&self.daemon.address).unwrap();
        let mut answer = String::new();
        write!(stream, "GET /v1/lookup?name=m{model} HTTP/1.0\r\n\r\n").unwrap();
        stream.read_to_string(&mut answer).unwrap();
        let answer: Value = serde_json::from_str(answer.split_once("\r\n\r\n").unwrap().1).unwrap();
        (answer["hit"] == true).then(|| text(&answer["path"]).into())
    }

    /// Opens and locks a model's folder, as a careful reader does. Returns `None` on a miss, or if
    /// the folder was evicted before the lock was taken.
    fn open(&self, model: usize) -> Option<(PathBuf, File)> {
        let path = self.hit(model)?;
        let folder = File::open(&path).ok()?;
        folder.lock_shared().unwrap();
        (path.metadata().ok()?.ino() == folder.metadata().unwrap().ino()).then_some((path, folder))
    }

    fn connect(&self, control_plane: Option<&Server>) {
        self.wires[0].lead_to(control_plane.map(|it| it.address.as_str()));
        self.wires[1].lead_to(control_plane.and(Some(&self.daemon.address)));
    }

    fn fill_disk(&self, with_inodes: bool) {
        let folder = format!("{}/../inodes", self.disk.cache());
        if with_inodes {
            let _ = fs::create_dir(&folder);
            for number in 0..400 {
                let _ = File::create(format!("{folder}/{number}"));
            }
        } else if !Path::new(&folder).exists() {
            self.disk.fill();
        }
    }

    /// Removes the cache's files of one kind.
    fn lose(&self, kind: &str) {
        let path = Path::new(&self.disk.cache()).join(kind);
        let _ = fs::remove_file(&path);
        for entry in fs::read_dir(&path).into_iter().flatten().flatten() {
            let _ = fs::remove_file(entry.path());
        }
    }

    fn empty_disk(&self) {
        let _ = fs::remove_dir_all(format!("{}/../inodes", self.disk.cache()));
        let _ = fs::remove_file(format!("{}/../filler", self.disk.cache()));
    }
}

/// Removes or truncates the weights, or flips a bit of them. After a flip it waits for the scrub,
/// because the bytes stay wrong until then.
fn corrupt(node: &Node, index: usize, model: &Model, weights: &Path, how: usize) {
    match how {
        0 => fs::remove_file(weights).unwrap(),
        1 => File::options()
            .write(true)
            .open(writable(weights))
            .unwrap()
            .set_len(MIB as u64)
            .unwrap(),
        _ => {
            flip_bit(weights, 3 << 20);
            eventually("the scrub finds it", || {
                node.hit(index).is_none() || model.weights.is_in(weights)
            });
        }
    }
}

fn writable(path: &Path) -> &Path {
    fs::set_permissions(path, std::os::unix::fs::PermissionsExt::from_mode(0o644)).unwrap();
    path
}

/// Models that no node can ever have: one is too large, one has too many files, and one is an
/// unsafe archive.
fn refused_specs(sandbox: &Sandbox) -> [Value; 3] {
    sandbox.model("o/large", 30 * MIB);
    let names: Vec<_> = (0..500).map(|number| format!("f{number}")).collect();
    let content = Content::new("x");
    let files: Vec<_> = names.iter().map(|name| (name.as_str(), &content)).collect();
    sandbox.origin.push("o/many", "main", &files);
    let archive = tar(&[(tar::EntryType::Symlink, "outside", b"/etc/passwd")]);
    let archive = sandbox.origin.put("unsafe.tar", &Content::new(archive));

    let spec = |source: &str, unpack| json!({ "source": source, "unpack": unpack, "nodeGroups": ["default"] });
    [
        spec("o/large", false),
        spec("o/many", false),
        spec(&archive, true),
    ]
}

#[test]
fn no_hit_is_wrong_nothing_in_use_goes_and_all_converges() {
    let setting = |name, usual| std::env::var(name).map_or(usual, |it| it.parse().unwrap());
    let seed = setting("CHAOS_SEED", 7070);
    let steps = setting("CHAOS_STEPS", 160);
    let sandbox = Sandbox::new().impatient();
    let mut random = fastrand::Rng::with_seed(seed);
    let models: Vec<_> = (0..MODELS)
        .map(|index| sandbox.model(&format!("o/m{index}"), 5 * MIB + index))
        .collect();
    let refused_specs = refused_specs(&sandbox);
    let mut control_plane = sandbox.control_plane();
    let start = |name| {
        let disk = Disk::new(&sandbox, "24m,nr_inodes=400");
        let wires = [Wire::new(), Wire::new()];
        let places = [
            "--cache-dir",
            &disk.cache(),
            "--control-plane",
            &wires[0].address,
            "--advertise",
            &wires[1].address,
        ];
        let daemon = sandbox.server(
            &[
                &["daemon", "--node", name, "--evict", "--scrub-every", "1s"],
                &places[..],
            ]
            .concat(),
        );
        Node {
            daemon,
            disk,
            wires,
            readers: BTreeMap::new(),
            idle_connections: Vec::new(),
        }
    };
    let mut nodes = ["a", "b", "c"].map(start);
    nodes
        .iter()
        .for_each(|node| node.connect(Some(&control_plane)));

    let mut assigned = BTreeSet::new();
    let mut tally = BTreeMap::<&str, u64>::new();
    let mut evictions = 0;
    for _ in 0..steps {
        let node = &mut nodes[random.usize(..3)];
        let index = random.usize(..MODELS);
        let how = random.usize(..3);
        let of_assigned = assigned.iter().copied().cycle().nth(index).unwrap_or(index);
        let action = match random.usize(..26) {
            0..=4 => {
                if assigned.len() == MOST_ASSIGNED {
                    control_plane.unassign(&format!("m{}", assigned.take(&of_assigned).unwrap()));
                }
                sandbox.origin.set_down(false);
                control_plane.assign(&format!("m{index}"), &format!("o/m{index}"), "default");
                assigned.insert(index);
                "assignments"
            }
            5 => {
                evictions += node.daemon.metric("modelcache_evictions_total");
                node.daemon.process.kill();
                node.daemon.start_again();
                "kills of a daemon"
            }
            6 => {
                control_plane.process.kill();
                control_plane.start_again();
                "kills of the control plane"
            }
            7 => {
                node.connect(None);
                "partitions"
            }
            8 => {
                node.fill_disk(how == 0);
                "full disks"
            }
            9 => {
                let fault = [
                    Fault::CutAfter(70_000),
                    Fault::status(503),
                    Fault::FlipBit(99),
                ][how]
                    .clone();
                sandbox.origin.inject(fault.on(WEIGHTS).times(1));
                sandbox.origin.set_down(index == 0);
                "origin faults"
            }
            10..=12
                if let Some((path, _lock)) = node
                    .open(of_assigned)
                    .filter(|_| !node.readers.contains_key(&of_assigned)) =>
            {
                corrupt(
                    node,
                    of_assigned,
                    &models[of_assigned],
                    &path.join(WEIGHTS),
                    how,
                );
                "corrupted files"
            }
            13 | 14 if let Some(reader) = node.open(of_assigned) => {
                node.readers = [(of_assigned, reader)].into();
                "readers"
            }
            15 => {
                sandbox.run(&["gc", "--control-plane", &control_plane.address]);
                "collections"
            }
            16 | 17 => {
                let kinds = [
                    "blobs".into(),
                    "pieces".into(),
                    "origins".into(),
                    "desired.json".into(),
                    format!("records/default/m{of_assigned}"),
                    format!("models/default/m{of_assigned}/current"),
                ];
                node.lose(&random.choice(kinds).unwrap());
                "lost files"
            }
            18 => {
                control_plane.process.kill();
                fs::remove_dir_all(sandbox.path("state")).unwrap();
                control_plane.start_again();
                sandbox.origin.set_down(false);
                for index in &assigned {
                    control_plane.assign(&format!("m{index}"), &format!("o/m{index}"), "default");
                }
                "lost states"
            }
            19 => {
                let spec = refused_specs[how].clone();
                control_plane.assign_spec("refused", spec);
                "refused models"
            }
            20 => {
                let connect = |_| TcpStream::connect(&node.daemon.address).unwrap();
                node.idle_connections = (0..100).map(connect).collect();
                "idle connections"
            }
            _ => {
                node.connect(Some(&control_plane));
                node.empty_disk();
                "healings"
            }
        };
        *tally.entry(action).or_default() += 1;
        for node in &nodes {
            node.readers
                .iter()
                .for_each(|(index, (path, _))| models[*index].assert_in(path));
            for (index, (path, _lock)) in
                (0..MODELS).filter_map(|index| Some((index, node.open(index)?)))
            {
                models[index].assert_in(path);
                *tally.entry("hits checked").or_default() += 1;
            }
        }
    }

    let calm = std::time::Instant::now();
    sandbox.origin.clear_faults();
    sandbox.origin.set_down(false);
    for node in &mut nodes {
        node.connect(Some(&control_plane));
        node.empty_disk();
        // A reader's unassigned model may be taking the room that an assigned one needs.
        node.readers.clear();
    }
    // A state that was lost has forgotten what was unassigned before, and the nodes keep that.
    control_plane.await_connected(nodes.len());
    sandbox
        .run(&["accept-state", "--control-plane", &control_plane.address])
        .succeeds();
    for (node, index) in nodes
        .iter()
        .flat_map(|node| (0..MODELS).map(move |index| (node, index)))
    {
        eventually("it has converged", || {
            node.hit(index).is_some() == assigned.contains(&index)
        });
        node.open(index)
            .inspect(|(path, _)| models[index].assert_in(path));
        if assigned.contains(&index) {
            let cache = PathBuf::from(node.disk.cache());
            let blob = cache.join("blobs").join(models[index].weights.sha256());
            let current = cache.join(format!("models/default/m{index}/current"));
            eventually("what was lost is back", || {
                blob.exists() && current.exists()
            });
        }
    }
    assigned.iter().for_each(|index| {
        drop(control_plane.await_condition(&format!("m{index}"), "Ready=True/Cached"))
    });
    evictions += nodes
        .iter()
        .map(|node| node.daemon.metric("modelcache_evictions_total"))
        .sum::<u64>();
    println!(
        "seed {seed}, {steps} steps: {tally:?}, {evictions} evictions; converged in {:.1?}",
        calm.elapsed()
    );
    assert!(tally["hits checked"] > 0);
}
