//! The part `hindered`: downloads beside a slow or stuck node, and behind other models.

use nix::sys::signal::Signal;

use crate::{
    download::{ModelFile, REPO, push_model, scratch_folder},
    far::{far_origin, overlapping_files},
    harness::*,
    network::origin_behind_link,
    nodes::{node_names, noise_files, seconds_until_published},
    report::{Report, Table, Target, Times},
};

const ORIGIN_BYTES_PER_SECOND: u64 = 25_000_000;
const SLOW_ORIGIN_LINK: [&str; 2] = ["--origin-bandwidth", "1M"];
const SLOW_PEER_LINK: [&str; 2] = ["--peer-bandwidth", "1M"];
const MAX_STUCK_SECONDS: f64 = 15.0;

pub fn measure() -> Report {
    let mut table = Table::comparison("Work");
    add_sick_nodes(&mut table);
    add_awaited_models(&mut table);
    Report {
        table: Some(table),
        note: "Each time is from one run.".into(),
    }
}

/// A fourth node, beside the three that are timed.
#[derive(Clone, Copy, Default)]
struct Fourth<'a> {
    flags: &'a [&'a str],
    is_stopped: bool,
    /// It starts with the others. Otherwise it starts before them, and so they read through it.
    starts_together: bool,
    /// A healthy reader starts before it.
    is_relay: bool,
}

fn add_sick_nodes(table: &mut Table) {
    let one_file = noise_files(1, 512 * MIB);
    let reader = Fourth::default();
    let relay = Fourth {
        is_relay: true,
        ..reader
    };
    let mut add = |work: &str, ours, other| {
        table.add_time_ratio(work, "a healthy one", Times { ours, other }, 1.25)
    };

    let beside_reader = time_three_nodes(&one_file, reader);
    let beside_relay = time_three_nodes(&one_file, relay);
    for (work, fourth, flags, healthy) in [
        (
            "A reader with a slow origin link",
            reader,
            SLOW_ORIGIN_LINK,
            beside_reader,
        ),
        (
            "A reader with a slow peer link",
            reader,
            SLOW_PEER_LINK,
            beside_reader,
        ),
        (
            "A parent with a slow peer link",
            relay,
            SLOW_PEER_LINK,
            beside_relay,
        ),
    ] {
        add(
            work,
            time_three_nodes(
                &one_file,
                Fourth {
                    flags: &flags,
                    ..fourth
                },
            ),
            healthy,
        );
    }

    let many_files = noise_files(16, 512 * MIB);
    let together = Fourth {
        starts_together: true,
        ..reader
    };
    let flags = [SLOW_ORIGIN_LINK, SLOW_PEER_LINK].concat();
    let ours = time_three_nodes(
        &many_files,
        Fourth {
            flags: &flags,
            ..together
        },
    );
    add(
        "16 files, and a node with two slow links",
        ours,
        time_three_nodes(&many_files, together),
    );

    for (work, fourth, other) in [
        ("A stuck reader", reader, beside_reader),
        ("A stuck parent", relay, beside_relay),
    ] {
        let ours = time_three_nodes(
            &one_file,
            Fourth {
                is_stopped: true,
                ..fourth
            },
        );
        let target = Target {
            description: format!("at most {MAX_STUCK_SECONDS} s"),
            is_met: ours - other <= MAX_STUCK_SECONDS,
        };
        let cost = format!("{:+.1} s", ours - other);
        table.add_times(
            work,
            "time, against a healthy one",
            Times { ours, other },
            cost,
            target,
        );
    }
}

/// Returns the seconds from the assignment to three healthy nodes until they have the model.
fn time_three_nodes(files: &[ModelFile], fourth: Fourth) -> f64 {
    let sandbox = Sandbox::with(origin_behind_link(ORIGIN_BYTES_PER_SECOND));
    push_model(&sandbox.origin, files);
    let control_plane = sandbox.control_plane();
    let nodes = node_names("n", 3);
    let _daemons: Vec<_> = nodes
        .iter()
        .map(|node| sandbox.daemon(&control_plane, node, "g"))
        .collect();
    let reader = sandbox.daemon(&control_plane, "reader", "reader");
    let mut sick = sandbox.daemon_with(
        &control_plane,
        "sick",
        &[&["--group", "sick"], fourth.flags].concat(),
    );

    let mut groups = Vec::new();
    let mut add_groups = |more: &[&'static str]| {
        groups.extend_from_slice(more);
        control_plane.assign_spec("m", json!({ "source": REPO, "nodeGroups": groups }));
    };
    let await_first_bytes = |daemon: &Server| {
        let received = |source| {
            daemon.metric(&format!(
                "modelcache_received_bytes_total{{source=\"{source}\"}}"
            ))
        };
        eventually("it has begun", || received("origin") + received("peer") > 0);
    };
    if fourth.is_relay {
        add_groups(&["reader"]);
        await_first_bytes(&reader);
    }
    if fourth.starts_together {
        add_groups(&["sick", "g"]);
    } else {
        add_groups(&["sick"]);
        await_first_bytes(&sick);
        if fourth.is_stopped {
            sick.process.signal(Signal::SIGSTOP);
        }
        add_groups(&["g"]);
    }
    seconds_until_published(&sandbox, &nodes, "default/m", files)
}

#[derive(Clone, Copy, PartialEq)]
enum Others {
    None,
    Stalled,
    Large,
}

fn add_awaited_models(table: &mut Table) {
    let scratch = scratch_folder();
    let large = overlapping_files(4, 2048, &scratch.path().join("noise"));
    for (size, bytes) in [("8 MiB", 8 * MIB), ("2 GiB", 2048 * MIB)] {
        let awaited = noise_files(2, bytes);
        let other = time_awaited(&awaited, &large, Others::None);
        for (kind, others) in [("stalled", Others::Stalled), ("large", Others::Large)] {
            let ours = time_awaited(&awaited, &large, others);
            let work = format!("{size} awaited, behind four {kind} models");
            table.add_time_ratio(&work, "alone", Times { ours, other }, 1.3);
        }
    }
}

/// Returns the seconds from a caller's request until the node has the model, from the far origin.
fn time_awaited(awaited: &[ModelFile], large: &[ModelFile], others: Others) -> f64 {
    let sandbox = Sandbox::with(far_origin());
    push_model(&sandbox.origin, awaited);
    let control_plane = sandbox.control_plane();
    let nodes = node_names("n", 1);
    let daemon = sandbox.daemon(&control_plane, &nodes[0], "g");
    control_plane.assign_spec(
        "m",
        json!({ "source": REPO, "nodeGroups": ["g"], "copies": 0 }),
    );

    let hold = sandbox.origin.hold(
        "other",
        if others == Others::Stalled {
            0
        } else {
            u64::MAX - 1
        },
    );
    if others != Others::None {
        at_once(large.iter().enumerate(), |(index, file)| {
            let name = format!("other{index}");
            sandbox
                .origin
                .push(&format!("o/{name}"), "main", &[(&file.name, &file.content)]);
            control_plane.assign(&name, &format!("o/{name}"), "g");
        });
        eventually("the others are under way", || {
            hold.waiting() >= 100 || sandbox.origin.bytes_sent() >= 1 << 30
        });
    }
    let _ensure = daemon.begin("NodeCache/Ensure", json!({ "name": "m" }));
    seconds_until_published(&sandbox, &nodes, "default/m", awaited)
}
