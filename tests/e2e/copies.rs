//! A model that only some nodes hold, and nodes that fetch it when somebody waits.

use crate::harness::*;

fn holders(control_plane: &Server) -> Value {
    control_plane.model("m")["status"]["holders"].clone()
}

#[test]
fn copies_stay_put_through_restarts_and_move_when_a_holder_leaves() {
    let mut sandbox = Sandbox::new();
    sandbox.set("MODELCACHE_NODE_TIMEOUT", "10s");
    let model = sandbox.model("o/m", 3 * MIB);
    let mut control_plane = sandbox.control_plane();
    let start = |node: &str, more: &[&str]| {
        sandbox.daemon_with(
            &control_plane,
            node,
            &[&["--group", "g", "--zone", &node[..1]], more].concat(),
        )
    };
    let mut nodes = vec![
        ("a1", start("a1", &[])),
        ("a2", start("a2", &[])),
        ("b1", start("b1", &[])),
    ];
    let full = start("c1", &["--limit", "1Mi"]);
    control_plane.assign_spec(
        "m",
        json!({ "source": "o/m", "nodeGroups": ["g"], "copies": 2 }),
    );
    control_plane.wait("m", 2).succeeds();
    let chosen = holders(&control_plane);
    assert!(
        [json!(["a1", "b1"]), json!(["a2", "b1"])].contains(&chosen),
        "{chosen}"
    );
    assert_eq!(full.miss(json!({ "name": "m" })), "Standby");

    control_plane.process.kill();
    control_plane.start_again();
    control_plane.wait("m", 2).succeeds();
    assert_eq!(holders(&control_plane), chosen);

    sandbox.origin.set_down(true);
    nodes.retain(|(name, _)| chosen[0] != *name);
    eventually("the other takes over", || {
        holders(&control_plane)[0] == nodes[0].0
    });
    control_plane.wait("m", 2).succeeds();
    model.assert_in(nodes[0].1.hit(json!({ "name": "m" })));
}

#[test]
fn with_no_copies_a_node_fetches_when_asked_and_ahead_of_its_queue() {
    let sandbox = Sandbox::new();
    let model = sandbox.model("o/m", 3 * MIB);
    let control_plane = sandbox.control_plane();
    let daemon = sandbox.daemon(&control_plane, "n", "g");
    let hold = sandbox.origin.hold("prefetch", 0);
    for index in 0..17 {
        control_plane.assign(
            &format!("p{index}"),
            &sandbox
                .origin
                .put(&format!("prefetch{index}"), &Content::noise(index, 2 * MIB)),
            "g",
        );
        // Sixteen stalled downloads run at once, and the last one queues.
        eventually("it has its slot", || {
            index >= 16 || hold.waiting() > index as usize
        });
    }
    control_plane.assign_spec(
        "m",
        json!({ "source": "o/m", "nodeGroups": ["g"], "copies": 0 }),
    );
    control_plane.await_condition("m", "Ready=True/OnDemand");
    eventually("it has heard of it", || {
        daemon.miss(json!({ "name": "m" })) == "Standby"
    });
    assert_eq!(sandbox.origin.bytes_sent(), 0);

    let ensure = |name| {
        sandbox
            .spawn_program(
                "curl",
                &[
                    "-s",
                    "-XPUT",
                    &format!("{}/v1/ensure?name={name}", daemon.address),
                ],
            )
            .finish()
            .json()
    };
    model.assert_in(text(&ensure("m")["path"]));
    assert_eq!(daemon.miss(json!({ "name": "p16" })), "Queued");
    assert_eq!(ensure("absent")["reason"], "ModelNotFound");
}

#[test]
fn a_download_that_is_no_longer_wanted_stops_and_goes_on_later() {
    let sandbox = Sandbox::new();
    let model = sandbox.model("o/m", 12 * MIB);
    let control_plane = sandbox.control_plane();
    let daemon = sandbox.daemon(&control_plane, "n", "g");
    let assign = |copies: u32| {
        control_plane.assign_spec(
            "m",
            json!({ "source": "o/m", "nodeGroups": ["g"], "copies": copies }),
        )
    };
    let hold = sandbox.origin.hold("model.safetensors", 8 * MIB as u64);
    assign(1);
    eventually("it has begun", || {
        crate::crashes::pieces_kept(sandbox.path("n").as_ref()) == 4
    });
    assign(0);
    eventually("it has stopped", || {
        daemon.miss(json!({ "name": "m" })) == "Standby"
    });
    drop(hold);
    assign(1);
    model.assert_in(daemon.ensure(json!({ "name": "m" })));
    assert!(daemon.metric("modelcache_received_bytes_total{source=\"origin\"}") < 13 * MIB as u64);
}
