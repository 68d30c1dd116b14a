//! However many nodes there are, the origin is read once.

use std::{
    fs::{self, File},
    os::unix::fs::{FileExt, PermissionsExt},
    path::Path,
    time::{Duration, Instant},
};

use nix::sys::signal::Signal;

use crate::{crashes::pieces_kept, harness::*};

const WEIGHTS: &str = "model.safetensors";
pub const FROM_ORIGIN: &str = "modelcache_received_bytes_total{source=\"origin\"}";
pub const FROM_PEERS: &str = "modelcache_received_bytes_total{source=\"peer\"}";
pub const SENT: &str = "modelcache_peer_sent_bytes_total";

pub fn daemons<'a>(sandbox: &'a Sandbox, control_plane: &Server, count: usize) -> Vec<Server<'a>> {
    (0..count)
        .map(|index| sandbox.daemon(control_plane, &format!("n{index}"), "g"))
        .collect()
}

pub fn by_name() -> Value {
    json!({ "name": "m" })
}

fn await_pieces(sandbox: &Sandbox, count: usize, pieces: u64) {
    let has_them = |index| pieces_kept(sandbox.path(&format!("n{index}")).as_ref()) >= pieces;
    eventually("every node has the first pieces", || {
        (0..count).all(has_them)
    });
}

/// The default read-ahead would cover all of a small model. `crashes` tests its size.
fn with_short_read_ahead() -> Sandbox {
    let mut sandbox = Sandbox::new();
    sandbox.set("MODELCACHE_READ_AHEAD", "8Mi");
    sandbox
}

/// The index of the node that reads the weights from the origin.
fn reader(nodes: &[Server]) -> usize {
    (0..nodes.len())
        .max_by_key(|index| nodes[*index].metric(FROM_ORIGIN))
        .unwrap()
}

#[track_caller]
fn assert_origin_sent_at_most(sandbox: &Sandbox, times: f64, size: u64) {
    let ratio = sandbox.origin.bytes_sent() as f64 / size as f64;
    println!("the origin sent {ratio:.3} times the size");
    assert!(ratio <= times, "the origin sent {ratio:.3} times the size");
}

#[test]
fn cold_nodes_cost_one_copy_and_a_late_one_needs_no_origin() {
    let shards: Vec<_> = (0..20)
        .map(|seed| Content::noise(seed, if seed < 4 { 9 * MIB + 1 } else { 5000 }))
        .collect();
    let names: Vec<_> = (0..shards.len())
        .map(|index| format!("part-{index}"))
        .collect();
    let size = shards.iter().map(Content::size).sum::<u64>();
    let is_whole = |folder: String| {
        names
            .iter()
            .zip(&shards)
            .all(|(name, it)| it.is_in(&Path::new(&folder).join(name)))
    };
    for count in [1, 4, 16] {
        let sandbox = Sandbox::new();
        sandbox.origin.push(
            "o/m",
            "main",
            &names
                .iter()
                .map(String::as_str)
                .zip(&shards)
                .collect::<Vec<_>>(),
        );
        let control_plane = sandbox.control_plane();
        let nodes = daemons(&sandbox, &control_plane, count);
        control_plane.assign_spec(
            "m",
            json!({ "source": "o/m", "nodeGroups": ["g", "from-zero"] }),
        );
        control_plane.wait("m", count).succeeds();
        assert!(nodes.iter().all(|node| is_whole(node.hit(by_name()))));
        let sent = sandbox.origin.bytes_sent();
        assert_one_copy(sent, size);

        let status = control_plane.model("m")["status"].clone();
        let from_origin = text(&status["originBytes"]).parse::<u64>().unwrap();
        let from_peers = text(&status["peerBytes"]).parse::<u64>().unwrap();
        // The status leaves out the bytes that hedges have wasted.
        assert!((size..=sent).contains(&from_origin), "{status}");
        assert!(from_origin + from_peers >= count as u64 * size);
        assert_eq!(
            nodes
                .iter()
                .map(|node| node.metric(FROM_PEERS))
                .sum::<u64>(),
            from_peers
        );
        assert!(
            count == 1
                || nodes
                    .iter()
                    .filter(|node| node.metric(FROM_ORIGIN) > 0)
                    .count()
                    > 1,
            "one node read it all"
        );

        sandbox.origin.set_down(true);
        let requests = sandbox.origin.requests().len();
        assert!(is_whole(
            sandbox
                .daemon(&control_plane, "late", "from-zero")
                .ensure(by_name())
        ));
        assert_eq!(sandbox.origin.requests().len(), requests);
    }
}

#[test]
fn when_the_origin_reader_is_killed_or_cut_off_a_follower_goes_on() {
    // A stopped process keeps its sockets open and answers nothing, as a node that is cut off does.
    for signal in [Signal::SIGKILL, Signal::SIGSTOP] {
        let sandbox = with_short_read_ahead();
        let model = sandbox.model("o/m", 60 * MIB);
        let control_plane = sandbox.control_plane();
        let mut nodes = daemons(&sandbox, &control_plane, 4);
        // Hold the origin reader as far ahead of its followers as it may get.
        let hold = sandbox.origin.hold_byte(WEIGHTS, 21 * MIB as u64);
        control_plane.assign("m", "o/m", "g");
        await_pieces(&sandbox, 4, 10);
        eventually("it is held", || hold.waiting() > 0);
        let mut victim = nodes.remove(reader(&nodes));
        victim.process.signal(signal);
        sandbox.origin.clear_faults();

        nodes
            .iter()
            .for_each(|node| model.assert_in(node.ensure(by_name())));
        assert_origin_sent_at_most(&sandbox, 1.3, model.weights.size());
    }
}

#[test]
fn a_reader_that_was_cut_off_does_not_read_what_its_follower_has_read_meanwhile() {
    let sandbox = with_short_read_ahead();
    let model = sandbox.model("o/m", 60 * MIB);
    let mut control_plane = sandbox.control_plane();
    let mut nodes = daemons(&sandbox, &control_plane, 2);
    let hold = sandbox.origin.hold_byte(WEIGHTS, 21 * MIB as u64);
    control_plane.assign("m", "o/m", "g");
    await_pieces(&sandbox, 2, 10);
    let mut victim = nodes.remove(reader(&nodes));
    // Kill the control plane, so that the stopped reader gets the origin back before it gets the
    // control plane back.
    control_plane.process.kill();
    victim.process.signal(Signal::SIGSTOP);
    sandbox.origin.clear_faults();
    model.assert_in(nodes[0].ensure(by_name()));

    drop(hold);
    victim.process.signal(Signal::SIGCONT);
    eventually("it waits, or is done", || {
        ["was cut off", "ready, "]
            .iter()
            .any(|it| victim.process.stderr().contains(it))
    });
    control_plane.start_again();
    model.assert_in(victim.ensure(by_name()));
    assert_origin_sent_at_most(&sandbox, 1.3, model.weights.size());
}

#[test]
fn with_the_control_plane_away_transfers_finish_even_past_a_dead_parent() {
    let sandbox = Sandbox::new();
    let model = sandbox.model("o/m", 20 * MIB);
    let mut control_plane = sandbox.control_plane();
    let mut nodes = daemons(&sandbox, &control_plane, 4);
    let hold = sandbox.origin.hold(WEIGHTS, 10 * MIB as u64);
    control_plane.assign("m", "o/m", "g");
    await_pieces(&sandbox, 4, 5);
    control_plane.process.kill();
    let is_relay =
        |node: &Server| node.metric(FROM_ORIGIN) < MIB as u64 && node.metric(SENT) > MIB as u64;
    nodes.remove(nodes.iter().position(is_relay).unwrap());
    drop(hold);
    nodes
        .iter()
        .for_each(|node| model.assert_in(node.ensure(by_name())));
    assert_one_copy(sandbox.origin.bytes_sent(), model.weights.size());
}

/// Corrupts a file as a failing disk would. The modification time stays the same, so no lookup
/// notices.
fn rot(path: &Path, offset: usize) {
    let date = path.metadata().unwrap().modified().unwrap();
    fs::set_permissions(path, fs::Permissions::from_mode(0o644)).unwrap();
    let file = File::options().write(true).open(path).unwrap();
    file.write_all_at(b"rot", offset as u64).unwrap();
    file.set_modified(date).unwrap();
}

#[test]
fn a_peer_with_wrong_bytes_is_caught_at_that_piece_and_repairs_its_copy() {
    for offset in [10 * MIB + 5, 20 * MIB + 5] {
        let sandbox = Sandbox::new();
        let model = sandbox.model("o/m", 21 * MIB);
        let control_plane = sandbox.control_plane();
        let rotten = sandbox.daemon(&control_plane, "rotten", "g");
        control_plane.assign("m", "o/m", "g");
        let weights = Path::new(&rotten.ensure(by_name())).join(WEIGHTS);
        rot(&weights, offset);

        let mut newcomer = sandbox.daemon(&control_plane, "new", "g");
        model.assert_in(newcomer.ensure(by_name()));
        assert_says(
            &newcomer.process.logged("avoiding the peer rotten"),
            &[&format!("at byte {} is wrong", offset - 5)],
        );
        assert_eq!(newcomer.metric("modelcache_peer_wrong_pieces_total"), 1);
        assert!(
            newcomer.metric(FROM_ORIGIN) <= (21 * MIB - offset + 100) as u64,
            "the good pieces were dropped"
        );
        eventually("it has repaired itself", || model.weights.is_in(&weights));
        model.assert_in(rotten.ensure(by_name()));
    }
}

#[test]
fn a_reader_whose_disk_spoils_a_piece_hears_of_it_before_it_publishes() {
    let sandbox = Sandbox::new();
    let model = sandbox.model("o/m", 20 * MIB);
    let control_plane = sandbox.control_plane();
    let first = sandbox.daemon(&control_plane, "n0", "g");
    let hold = sandbox.origin.hold(WEIGHTS, 10 * MIB as u64);
    control_plane.assign("m", "o/m", "g");
    await_pieces(&sandbox, 1, 5);
    rot(
        &crate::crashes::partial_weights(sandbox.path("n0").as_ref()),
        3 * MIB,
    );
    let second = sandbox.daemon(&control_plane, "n1", "g");
    eventually("the second turns to the origin", || {
        second.metric(FROM_ORIGIN) > MIB as u64
    });
    drop(hold);
    [first, second]
        .iter()
        .for_each(|node| model.assert_in(node.ensure(by_name())));
}

#[test]
fn an_origin_with_wrong_bytes_gets_nothing_published_anywhere() {
    let sandbox = Sandbox::new();
    let model = sandbox.model("o/m", 9 * MIB);
    let control_plane = sandbox.control_plane();
    let nodes = daemons(&sandbox, &control_plane, 3);
    sandbox.origin.inject(Fault::FlipBit(7).on(WEIGHTS));
    control_plane.assign("m", "o/m", "g");
    eventually("all have failed", || {
        nodes
            .iter()
            .all(|node| node.lookup(by_name())["reason"] == "DigestMismatch")
    });
    assert!(
        (0..3).all(|index| files_in(sandbox.path(&format!("n{index}/models")).as_ref()).is_empty())
    );

    // Followers that have the start of a corrupt download discard it when their parent reads the
    // origin again.
    sandbox.origin.clear_faults();
    sandbox
        .origin
        .inject(Fault::FlipBit(7).on(WEIGHTS).times(1));
    control_plane.assign("m", "o/m", "g");
    control_plane.await_condition("m", "Ready=True/Cached");
    nodes
        .iter()
        .for_each(|node| model.assert_in(node.hit(by_name())));
    assert!(
        nodes
            .iter()
            .all(|node| node.metric("modelcache_peer_wrong_pieces_total") == 0)
    );
}

#[test]
fn sources_without_digests_are_shared_too() {
    let content = Content::noise(1, 8 * MIB);
    for (validator, framing) in [
        (Validator::Etag, Framing::Length),
        (Validator::None, Framing::Chunked),
    ] {
        let sandbox = Sandbox::new();
        sandbox.origin.behave(|it| {
            it.validator = validator;
            it.framing = framing;
        });
        let url = sandbox.origin.put("w.bin", &content);
        let control_plane = sandbox.control_plane();
        let nodes = daemons(&sandbox, &control_plane, 4);
        control_plane.assign("m", &url, "g");
        control_plane.wait("m", 4).succeeds();
        assert!(
            nodes
                .iter()
                .all(|node| content.is_in(&Path::new(&node.hit(by_name())).join("w.bin")))
        );
        assert_one_copy(sandbox.origin.bytes_sent(), content.size());
    }
}

#[test]
fn a_node_with_no_reachable_peer_reads_the_origin_and_says_so() {
    let sandbox = Sandbox::new();
    let model = sandbox.model("o/m", 3 * MIB);
    let control_plane = sandbox.control_plane();
    let holder = sandbox.daemon_with(
        &control_plane,
        "walled",
        &["--group", "g", "--advertise", "127.0.0.1:1"],
    );
    control_plane.assign("m", "o/m", "g");
    control_plane.wait("m", 1).succeeds();
    control_plane.await_condition("m", "OriginFallback=False/AsExpected");

    let lonely = sandbox.daemon(&control_plane, "lonely", "g");
    model.assert_in(lonely.ensure(by_name()));
    assert_says(
        &control_plane.await_condition("m", "OriginFallback=True/NoUsablePeer"),
        &["lonely read the origin"],
    );
    assert_eq!(
        [&holder, &lonely].map(|node| node.metric("modelcache_origin_fallbacks_total")),
        [0, 1]
    );
}

#[test]
fn a_node_reads_within_its_zone_and_leaves_a_slow_parent() {
    let sandbox = Sandbox::new();
    let model = sandbox.model("o/m", 60 * MIB);
    let control_plane = sandbox.control_plane();
    let start = |node, more: &[&str]| {
        sandbox.daemon_with(&control_plane, node, &[&["--group", "g"], more].concat())
    };
    let far = start("far", &["--zone", "a"]);
    let mut near = start("near", &["--zone", "b"]);
    control_plane.assign("m", "o/m", "g");
    control_plane.wait("m", 2).succeeds();
    near.process.terminate();
    let near = start("near", &["--zone", "b", "--peer-bandwidth", "1M"]);
    let sent_from_afar = far.metric(SENT);

    let mut newcomer = start("new", &["--zone", "b"]);
    model.assert_in(newcomer.ensure(by_name()));
    newcomer.process.logged("the peer near is slow");
    assert!(near.metric(SENT) > 0 && far.metric(SENT) - sent_from_afar > 30 * MIB as u64);
    assert_eq!(newcomer.metric(FROM_ORIGIN), 0);
}

#[test]
fn a_new_node_reads_one_file_from_all_warm_peers() {
    let sandbox = Sandbox::new();
    let model = sandbox.model("o/m", 48 * MIB);
    let control_plane = sandbox.control_plane();
    let flags = ["--group", "g", "--peer-bandwidth", "8M"];
    let warm = ["a", "b", "c"].map(|node| sandbox.daemon_with(&control_plane, node, &flags));
    control_plane.assign("m", "o/m", "g");
    control_plane.wait("m", 3).succeeds();
    let sent_before = warm.each_ref().map(|node| node.metric(SENT));

    let newcomer = sandbox.daemon(&control_plane, "new", "g");
    model.assert_in(newcomer.ensure(by_name()));
    for (node, before) in warm.iter().zip(sent_before) {
        assert!(node.metric(SENT) - before >= 2 * MIB as u64);
    }
    assert_eq!(newcomer.metric(FROM_ORIGIN), 0);
}

#[test]
fn a_parent_with_more_readers_than_slots_is_not_taken_for_dead() {
    let sandbox = Sandbox::new();
    let shards: Vec<_> = (0..8)
        .map(|seed| (format!("part-{seed}"), Content::noise(seed, 9 * MIB)))
        .collect();
    sandbox.origin.push(
        "o/m",
        "main",
        &shards
            .iter()
            .map(|(name, it)| (name.as_str(), it))
            .collect::<Vec<_>>(),
    );
    let control_plane = sandbox.control_plane();
    let holder = sandbox.daemon_with(
        &control_plane,
        "holder",
        &["--group", "g", "--peer-bandwidth", "3M"],
    );
    control_plane.assign("m", "o/m", "g");
    holder.ensure(by_name());
    let newcomer = sandbox.daemon(&control_plane, "new", "g");
    newcomer.ensure(by_name());
    assert_eq!(newcomer.metric(FROM_ORIGIN), 0);
}

/// If the follower did not make way, two nodes could each follow the other for one of two models,
/// and wait for ever.
#[test]
fn a_follower_that_gets_nothing_makes_way_for_another_model_with_the_same_file() {
    let mut sandbox = Sandbox::new();
    sandbox.set("MODELCACHE_RETRY_FOR", "1h");
    let content = Content::noise(1, 5000);
    let control_plane = sandbox.control_plane();
    ["o/a", "o/b"]
        .iter()
        .for_each(|repo| drop(sandbox.origin.push(repo, "main", &[("shared", &content)])));
    let hold = sandbox.origin.hold("o/b/resolve", 0);
    let _reader = sandbox.daemon(&control_plane, "reader", "g");
    control_plane.assign_spec("b", json!({ "source": "o/b", "nodeGroups": ["g", "h"] }));
    eventually("it is held", || hold.waiting() > 0);
    let follower = sandbox.daemon(&control_plane, "follower", "h");
    eventually("it has the claim", || {
        !files_in(sandbox.path("follower/origins").as_ref()).is_empty()
    });

    control_plane.assign("a", "o/a", "h");
    ["a", "b"].iter().for_each(|name| {
        assert!(content.is_in(&Path::new(&follower.ensure(json!({ "name": name }))).join("shared")))
    });
}

#[test]
fn a_source_without_digests_is_passed_on_while_its_seal_waits_for_the_control_plane() {
    let sandbox = Sandbox::new();
    let content = Content::noise(1, 20 * MIB);
    let url = sandbox.origin.put("w.bin", &content);
    let mut control_plane = sandbox.control_plane();
    let mut nodes = daemons(&sandbox, &control_plane, 4);
    let hold = sandbox.origin.hold("w.bin", 10 * MIB as u64);
    control_plane.assign("m", &url, "g");
    await_pieces(&sandbox, 4, 5);
    control_plane.process.kill();
    drop(hold);
    nodes
        .iter_mut()
        .for_each(|node| drop(node.process.logged("wait for their seal")));
    eventually("it is shown", || {
        nodes[0].miss(by_name()) == "ControlPlaneUnavailable"
    });
    control_plane.start_again();
    control_plane.await_condition("m", "Ready=True/Cached");
    assert_one_copy(sandbox.origin.bytes_sent(), content.size());
}

/// A limit can only make a transfer take longer, so a lower bound on time cannot flake.
#[test]
fn bandwidth_limits_hold() {
    let sandbox = Sandbox::new();
    let model = sandbox.model("o/m", 12 * MIB);
    let control_plane = sandbox.control_plane();
    control_plane.assign("m", "o/m", "g");
    let mut nodes = Vec::new();
    for (node, flag) in [("a", "--origin-bandwidth"), ("b", "--peer-bandwidth")] {
        let started = Instant::now();
        nodes.push(sandbox.daemon_with(&control_plane, node, &["--group", "g", flag, "4Mi"]));
        model.assert_in(nodes.last().unwrap().ensure(by_name()));
        // The bound allows for the first piece, which is sent without delay.
        assert!(started.elapsed() >= Duration::from_millis(2500), "{flag}");
    }
    assert_eq!(nodes[1].metric(FROM_ORIGIN), 0);
    sandbox
        .run(&["pull", "o/m", "--origin-bandwidth", "50%"])
        .fails(2, &["not a rate", "200M"]);
}

#[test]
fn a_429_at_one_node_holds_back_the_others_and_the_control_plane() {
    let sandbox = Sandbox::new();
    let url = |name| sandbox.origin.put(name, &Content::noise(1, 99));
    let mut control_plane = sandbox.control_plane();
    control_plane.assign("m", &url("second"), "h");
    let _refused = sandbox.daemon(&control_plane, "a", "g");
    sandbox.origin.inject(
        Fault::Status(429, vec![("Retry-After", "8".into())])
            .on("first")
            .times(1),
    );
    control_plane.assign("first", &url("first"), "g");
    control_plane.process.logged("pausing all nodes' requests");

    let other = sandbox.daemon(&control_plane, "b", "h");
    control_plane.assign("third", &url("third"), "h");
    other.ensure(by_name());
    other.ensure(json!({ "name": "third" }));
    let requests = sandbox.origin.requests();
    let refusal = requests.iter().position(|seen| seen.status == 429).unwrap();
    assert!(
        requests[refusal + 1].at - requests[refusal].at >= Duration::from_secs(8),
        "{:?}",
        requests[refusal + 1]
    );
}
