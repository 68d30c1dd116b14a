//! The part `fleet`: how long several nodes take to get one model, from the origin and each other.

use std::{
    path::Path,
    time::{Duration, Instant},
};

use crate::{
    download::{
        ModelFile, REPO, has_files, push_model, python_package_version, script, warm_up_memory,
    },
    far::far_origin,
    harness::*,
    median,
    network::{Host, origin_behind_link},
    nodes::{SecureFleet, node_names, noise_files, seconds_until_published},
    report::{Report, Table, Target, Times},
};

const ROUNDS: usize = 3;
const SHAPED_NODES: usize = 16;
const SHAPED_LINK_BYTES_PER_SECOND: u64 = 12_500_000;

pub fn measure() -> Report {
    let mut table = Table::comparison("Work");
    let capped = TestOrigin::start();
    capped.behave(|behavior| behavior.bytes_per_second_per_connection = Some(1_000_000));
    let copies = [
        add_eight_cold_nodes(
            &mut table,
            "Eight cold nodes, a shared link",
            origin_behind_link(50_000_000),
            noise_files(4, 512 * MIB),
        ),
        add_eight_cold_nodes(
            &mut table,
            "Eight cold nodes, capped connections",
            capped,
            noise_files(1, 192 * MIB),
        ),
        add_eight_cold_nodes(
            &mut table,
            "Eight cold nodes, the far origin",
            far_origin(),
            noise_files(1, 192 * MIB),
        ),
        add_shaped_nodes(&mut table),
    ];
    let most_copies = copies.into_iter().fold(0.0, f64::max);
    table.add_figure(
        "Any of these",
        "read from the origin",
        most_copies,
        "copies",
        1.05,
    );
    add_warm_peers(&mut table);
    table.add_figure(
        "Two namespaces, with the same files",
        "read from the origin",
        copies_for_two_namespaces(),
        "copies",
        1.05,
    );

    let libtorrent = python_package_version("torrent-python", "libtorrent");
    Report {
        table: Some(table),
        note: format!("With libtorrent {libtorrent}."),
    }
}

fn total_bytes(files: &[ModelFile]) -> f64 {
    files.iter().map(|file| file.content.size() as f64).sum()
}

fn hub_with(origin: TestOrigin, files: &[ModelFile]) -> Sandbox {
    push_model(&origin, files);
    Sandbox::with(origin)
}

/// Returns the most copies that the origin sent to eight nodes.
fn add_eight_cold_nodes(
    table: &mut Table,
    work: &str,
    origin: TestOrigin,
    files: Vec<ModelFile>,
) -> f64 {
    let hub = hub_with(origin, &files);
    let mut one_node = Vec::new();
    let mut eight_nodes = Vec::new();
    let mut most_bytes = 0;
    for _ in 0..ROUNDS {
        one_node.push(time_cold_nodes(&hub, &files, 1));
        let sent_before = hub.origin.bytes_sent();
        eight_nodes.push(time_cold_nodes(&hub, &files, 8));
        most_bytes = most_bytes.max(hub.origin.bytes_sent() - sent_before);
    }
    let times = Times {
        ours: median(eight_nodes),
        other: median(one_node),
    };
    table.add_time_ratio(work, "one node", times, 1.25);
    most_bytes as f64 / total_bytes(&files)
}

fn time_cold_nodes(hub: &Sandbox, files: &[ModelFile], count: usize) -> f64 {
    let sandbox = Sandbox::new().with_variables(hub, &[]);
    let control_plane = sandbox.control_plane();
    let nodes = node_names("n", count);
    let _daemons: Vec<_> = nodes
        .iter()
        .map(|node| sandbox.daemon(&control_plane, node, "g"))
        .collect();
    warm_up_memory(
        sandbox.path("warm").as_ref(),
        count as u64 * total_bytes(files) as u64,
    );
    control_plane.assign("m", REPO, "g");
    seconds_until_published(&sandbox, &nodes, "default/m", files)
}

/// Returns the copies that the origin sent.
fn add_shaped_nodes(table: &mut Table) -> f64 {
    let files = noise_files(1, 768 * MIB);
    let hosts: Vec<_> = (0..SHAPED_NODES)
        .map(|_| Host::with_link(SHAPED_LINK_BYTES_PER_SECOND))
        .collect();
    let sandbox = hub_with(origin_behind_link(SHAPED_LINK_BYTES_PER_SECOND), &files);
    let nodes = node_names("n", SHAPED_NODES);
    let fleet = SecureFleet::on_bridge(&sandbox);
    let daemons: Vec<_> = nodes
        .iter()
        .zip(&hosts)
        .map(|(node, host)| fleet.daemon(node, Some(host)))
        .collect();
    fleet.assign(REPO, &["n"]);
    let ours = seconds_until_published(&sandbox, &nodes, "default/m", &files);
    let copies = sandbox.origin.bytes_sent() as f64 / total_bytes(&files);
    drop((daemons, fleet));
    drop(sandbox);

    let work = "Sixteen cold nodes, shaped links, TLS";
    let one_copy = total_bytes(&files) / SHAPED_LINK_BYTES_PER_SECOND as f64;
    table.add_time_ratio(
        work,
        "one copy on a link",
        Times {
            ours,
            other: one_copy,
        },
        1.3,
    );
    let other = time_libtorrent(&hosts, &files);
    table.add_speed_ratio(work, "libtorrent", Times { ours, other }, 1.0);
    copies
}

/// The seed has a link like the origin's. The time runs from when all nodes are set up.
fn time_libtorrent(hosts: &[Host], files: &[ModelFile]) -> f64 {
    let sandbox = Sandbox::new();
    let ModelFile { name, content } = &files[0];
    sandbox.write(
        &format!("seed/{name}"),
        content.read(0, content.size() as usize),
    );
    let seed_host = Host::with_link(SHAPED_LINK_BYTES_PER_SECOND);
    let script = script("torrent.py");

    // Each node connects to those that were started before it.
    let mut earlier = Vec::new();
    let mut start = |role, folder: &str, host: &Host| {
        let own = [script.as_str(), role, folder, &host.address];
        let args: Vec<_> = own
            .into_iter()
            .chain(earlier.iter().map(String::as_str))
            .collect();
        let mut process = host.run(|| sandbox.spawn_program("torrent-python", &args));
        process.logged("ready");
        earlier.push(host.address.clone());
        process
    };
    let _seed = start("seed", "seed", &seed_host);
    let folders = node_names("n", hosts.len());
    let mut nodes: Vec<_> = folders
        .iter()
        .zip(hosts)
        .map(|(folder, host)| start("fetch", folder, host))
        .collect();

    sandbox.write("go", "");
    let started = Instant::now();
    for node in &mut nodes {
        node.logged("done");
    }
    let seconds = started.elapsed().as_secs_f64();
    eventually("libtorrent has written all files", || {
        folders
            .iter()
            .all(|folder| has_files(Path::new(&sandbox.path(folder)), files))
    });
    seconds
}

fn add_warm_peers(table: &mut Table) {
    const PEER_BYTES_PER_SECOND: f64 = 10e6;
    let files = noise_files(1, 512 * MIB);
    let sandbox = hub_with(TestOrigin::start(), &files);
    let control_plane = sandbox.control_plane();

    // The peers get the model first, and their limit afterwards.
    let warm = node_names("warm", 4);
    let mut daemons: Vec<_> = warm
        .iter()
        .map(|node| sandbox.daemon(&control_plane, node, "warm"))
        .collect();
    control_plane.assign("m", REPO, "warm");
    seconds_until_published(&sandbox, &warm, "default/m", &files);
    for (node, daemon) in warm.iter().zip(&mut daemons) {
        daemon.process.terminate();
        *daemon = sandbox.daemon_with(
            &control_plane,
            node,
            &["--group", "warm", "--peer-bandwidth", "10M"],
        );
    }
    let new = node_names("new", 1);
    let newcomer = sandbox.daemon(&control_plane, &new[0], "new");
    control_plane.assign_spec(
        "m",
        json!({ "source": REPO, "nodeGroups": ["warm", "new"] }),
    );
    let times = Times {
        ours: seconds_until_published(&sandbox, &new, "default/m", &files),
        other: total_bytes(&files) / (4.0 * PEER_BYTES_PER_SECOND),
    };
    assert_eq!(
        newcomer.metric(r#"modelcache_received_bytes_total{source="origin"}"#),
        0
    );

    let percent = 100.0 * times.other / times.ours;
    let target = Target {
        description: "at least 90%".into(),
        is_met: percent >= 90.0,
    };
    table.add_times(
        "A new node, four warm peers",
        "use of their sum",
        times,
        format!("{percent:.0}%"),
        target,
    );
}

/// Each namespace has its own group of two nodes, and both ask at the same time.
fn copies_for_two_namespaces() -> f64 {
    let files = noise_files(4, 512 * MIB);
    let sandbox = hub_with(origin_behind_link(100_000_000), &files);
    sandbox
        .origin
        .behave(|behavior| behavior.delay = Duration::from_millis(20));
    let control_plane = sandbox.control_plane();
    let teams = ["a", "b"];
    let mut daemons = Vec::new();
    for team in teams {
        daemons.extend(
            node_names(team, 2)
                .iter()
                .map(|node| sandbox.daemon(&control_plane, node, team)),
        );
    }
    at_once(teams, |team| {
        let spec = json!({ "source": REPO, "nodeGroups": [team] });
        control_plane.call(
            "ControlPlane/AssignModel",
            json!({ "namespace": team, "name": "m", "spec": spec }),
        );
        seconds_until_published(&sandbox, &node_names(team, 2), &format!("{team}/m"), &files);
    });
    sandbox.origin.bytes_sent() as f64 / total_bytes(&files)
}
