//! Measures what a compile cache saves, and what it adds to a pod's start.

use std::time::{Duration, Instant};

use crate::{
    harness::*,
    lab::*,
    median,
    pod::Pod,
    pods::{Cluster, create_with_marker, wait_for_path},
    report::{Report, Table, Target, Times},
};

const TORCH_ROUNDS: usize = 3;
const START_ROUNDS: u32 = 9;
const MODEL: &str = "weights";
/// Only the pod `maker` compiles, and becomes Ready. It makes 1,600 files of 128 KiB.
const SCRIPT: &str = "touch /tmp/started; test $(hostname) = maker && cd /modelcache/compile &&
    for name in $(seq 1600); do head -c 131072 /dev/urandom > $name; done";

pub fn measure_first_call() -> Report {
    let _cluster = Cluster::start("up");
    let lab = Lab::on_new_cluster();
    lab.group("second", &["node2"], json!({}));
    lab.lookup("node2", "absent");

    let run = |round: usize, node: &str| {
        let name = format!("{node}-{round}");
        let pod = Pod::new(&name).on(node);
        lab.create(pod.compiling_with_torch(&lab, &format!("round-{round}")));
        (lab.torch_report(&name), name)
    };
    let mut cold = Vec::new();
    let mut warm = Vec::new();
    let mut version = String::new();
    for round in 0..TORCH_ROUNDS {
        let (first, name) = run(round, "node1");
        lab.await_saved(&name);
        let (second, _) = run(round, "node2");
        assert_eq!(second["counters"]["fxgraph_cache_hit"], 1);
        assert_eq!(second["output"], first["output"]);
        cold.extend(first["seconds"].as_f64());
        warm.extend(second["seconds"].as_f64());
        version = text(&first["version"]).into();
        lab.sh("kubectl delete pods --all");
    }

    let times = Times {
        ours: median(warm),
        other: median(cold),
    };
    let mut table = Table::comparison("On the second node");
    table.add_speed_ratio("The model's first call", "the first node", times, 10.0);
    Report {
        table: Some(table),
        note: format!("With PyTorch {version} on the CPU."),
    }
}

/// One kind of pod, which is timed with and without the annotation.
struct Case {
    title: &'static str,
    result: &'static str,
    most_added_seconds: f64,
    /// It is also given the name of the usual image by its digest.
    edit: fn(Pod, &str) -> Pod,
}

const CASES: [Case; 6] = [
    Case {
        title: "A hit on 200 MiB",
        result: "Hit",
        most_added_seconds: 2.0,
        edit: |pod, _| pod,
    },
    Case {
        title: "The same, with the image named by its digest",
        result: "Hit",
        most_added_seconds: 2.0,
        edit: |mut pod, by_digest| {
            pod.server()["image"] = json!(by_digest);
            pod
        },
    },
    Case {
        title: "A miss",
        result: "Miss",
        most_added_seconds: 1.0,
        edit: |pod, _| with_other_arguments(pod),
    },
    Case {
        title: "A miss in which only the image's digest differs",
        result: "Miss",
        most_added_seconds: 1.0,
        edit: |mut pod, _| {
            pod.server()["image"] = json!("lab.local/other:1");
            pod
        },
    },
    Case {
        title: "A miss in a Job",
        result: "Miss",
        most_added_seconds: 1.0,
        edit: |pod, _| with_other_arguments(pod).with_spec("restartPolicy", json!("Never")),
    },
    Case {
        title: "A miss in a pod that has no wait container",
        result: "Miss",
        most_added_seconds: 1.0,
        edit: |mut pod, _| {
            pod.0["metadata"]["labels"] = Value::Null;
            pod
        },
    },
];

fn with_other_arguments(mut pod: Pod) -> Pod {
    pod.server()["args"] = json!(["other"]);
    pod
}

fn server(name: &str, label: &str) -> Pod {
    let pod = Pod::new(name).labelled(MODEL).on("node1");
    pod.compiling(label, SCRIPT)
}

/// Gives the usual image on node1 the name that a pull would have added, and returns that.
fn name_image_by_digest(lab: &Lab) -> String {
    let script = "images='ctr -n k8s.io images'
        digest=$($images ls name==lab.local/busybox:1 | grep -o 'sha256:[0-9a-f]*')
        $images tag lab.local/busybox:1 lab.local/busybox@$digest";
    let ran = lab.spawn_on("node1", script).finish().succeeds();
    ran.stdout.trim().into()
}

pub fn measure_starts() -> Report {
    let _cluster = Cluster::start("up");
    let lab = Lab::on_new_cluster();
    lab.lab(&["busybox-image", "lab.local/other:1", "1"]);
    let by_digest = name_image_by_digest(&lab);
    lab.cache(MODEL, MIB, &["h100"]);
    lab.await_condition(&format!("cmodel {MODEL}"), "Ready=True/Cached");
    let cache = lab.save_kernels(server("maker", "true"));
    assert!(cache["status"]["sizeBytes"].as_u64() > Some(200 << 20));
    lab.sh("kubectl delete pods --all");

    let headers = [
        "Until the server has started",
        "Without",
        "With",
        "Added",
        "Our own work",
    ];
    let mut table = Table::new(&headers);
    for case in &CASES {
        let rounds: Vec<_> = (0..START_ROUNDS)
            .map(|index| run_round(&lab, case, &by_digest, index))
            .collect();
        let of_rounds = |figure: fn(&Round) -> f64| median(rounds.iter().map(figure));
        let added = of_rounds(|round| round.with - round.without);
        let figures = [
            of_rounds(|round| round.without),
            of_rounds(|round| round.with),
            added,
            of_rounds(|round| round.own_work),
        ];
        let mut cells = vec![case.title.to_owned()];
        cells.extend(figures.map(|seconds| format!("{seconds:.2} s")));
        let target = Target {
            description: format!("at most {} s added", case.most_added_seconds),
            is_met: added <= case.most_added_seconds,
        };
        table.add_row(cells, Some(target));
    }
    Report {
        table: Some(table),
        note: format!("Each figure is a median of {START_ROUNDS}."),
    }
}

/// All are in seconds.
struct Round {
    without: f64,
    with: f64,
    /// How long the container ran that fills the folder.
    own_work: f64,
}

/// The kubelet works in rounds of one second. So both pods are created at the same point of such a
/// round, and that point moves on with `index`.
fn run_round(lab: &Lab, case: &Case, by_digest: &str, index: u32) -> Round {
    let offset = Duration::from_secs(1) + Duration::from_secs(index.into()) / START_ROUNDS;
    let time = |name: &str, label: &str| {
        // A server that follows an init container starts just after the beginning of a round.
        let clock = server(&format!("before-{name}"), "false");
        wait_for_path(&create_with_marker(lab, clock));
        std::thread::sleep(offset);

        let created_at = Instant::now();
        let marker = create_with_marker(lab, (case.edit)(server(name, label), by_digest));
        (wait_for_path(&marker) - created_at).as_secs_f64()
    };
    let without = time("without", "false");
    let with = time("with", "true");

    let report = lab.restored("with");
    assert_eq!(report["result"], case.result, "{report}");
    lab.sh("kubectl delete pods --all");
    Round {
        without,
        with,
        own_work: report["milliseconds"].as_f64().unwrap() / 1000.0,
    }
}
