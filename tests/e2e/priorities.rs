//! Which of a node's models is downloaded first.

use crate::{harness::*, peers::FROM_ORIGIN};

/// Assigns a model whose only file has the model's name and this many MiB.
fn assign(sandbox: &Sandbox, control_plane: &Server, name: &str, mebibytes: usize, priority: i32) {
    let content = Content::noise(fastrand::u64(..), mebibytes * MIB);
    let source = format!("o/{name}");
    sandbox.origin.push(&source, "main", &[(name, &content)]);
    let spec = json!({ "source": source, "nodeGroups": ["g"], "priority": priority });
    let model = control_plane.assign_spec(name, spec);
    assert_eq!(model["spec"]["priority"], priority);
}

#[test]
fn stalled_models_hold_up_no_other() {
    let mut sandbox = Sandbox::new();
    sandbox.set("MODELCACHE_STALL_TIMEOUT", "1h");
    let control_plane = sandbox.control_plane();
    let daemon = sandbox.daemon(&control_plane, "a", "g");
    let _hold = sandbox.origin.hold("stalled", 0);
    for index in 0..6 {
        let name = format!("stalled{index}");
        assign(&sandbox, &control_plane, &name, 40, 0);
        eventually("it has begun", || {
            daemon.miss(json!({ "name": name })) == "Fetching"
        });
    }
    assign(&sandbox, &control_plane, "healthy", 8, 0);
    control_plane.wait("healthy", 1).succeeds();
}

/// Four models fill the queue, and would use all the bandwidth for a minute.
#[test]
fn a_higher_priority_or_a_waiting_caller_gets_the_queue_and_the_bandwidth() {
    for (priority, is_awaited) in [(1, false), (-1, true)] {
        let sandbox = Sandbox::new();
        let control_plane = sandbox.control_plane();
        let flags = ["--group", "g", "--origin-bandwidth", "4Mi"];
        let daemon = sandbox.daemon_with(&control_plane, "a", &flags);
        for index in 0..4 {
            assign(&sandbox, &control_plane, &format!("large{index}"), 60, 0);
        }
        eventually("all have begun", || {
            (0..4).all(|index| sandbox.origin.bytes_sent_of(&format!("large{index}")) > 0)
        });

        assign(&sandbox, &control_plane, "urgent", 20, priority);
        let _caller =
            is_awaited.then(|| daemon.begin("NodeCache/Ensure", json!({ "name": "urgent" })));
        control_plane.wait("urgent", 1).succeeds();

        // With equal shares, the others would have had four requests for each of its ten.
        let requests = sandbox.origin.requests();
        let is_urgent: Vec<_> = requests
            .iter()
            .filter(|request| request.on_cdn && request.method == "GET")
            .map(|request| request.path.contains("urgent"))
            .collect();
        let first = is_urgent.iter().position(|it| *it).unwrap();
        let last = is_urgent.iter().rposition(|it| *it).unwrap();
        let others = is_urgent[first..last].iter().filter(|it| !**it).count();
        assert!(others <= 10, "{is_urgent:?}");
        assert!(daemon.metric(FROM_ORIGIN) < 200 * MIB as u64);
    }
}
