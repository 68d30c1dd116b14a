//! Measures how soon pods start on the test cluster.

use std::{
    path::{Path, PathBuf},
    process::Command,
    time::{Duration, Instant},
};

use crate::{
    harness::*,
    lab::*,
    median,
    pod::Pod,
    report::{Report, Table, Target},
};

const ROUNDS: usize = 7;

/// A running test cluster, which is removed when this is dropped.
pub struct Cluster;

impl Cluster {
    /// `subcommand` is `up` or `up-head`. See `tests/lab/lab`.
    pub fn start(subcommand: &str) -> Self {
        let status = Command::new(SCRIPT).arg(subcommand).status().unwrap();
        assert!(status.success());
        Self
    }
}

impl Drop for Cluster {
    fn drop(&mut self) {
        let _ = Command::new(SCRIPT).arg("down").status();
    }
}

/// The seconds until each kind of pod has started.
struct StartTimes {
    /// A pod that waits for its model. The time runs from the publishing of the model, and the
    /// other times run from `kubectl create`.
    waiting: f64,
    /// A pod that uses no model.
    bare: f64,
    /// A pod on a warm node that mounts the model's claim.
    claiming: f64,
    /// A pod on a warm node that has the label, and so gets an init container.
    labelled: f64,
}

pub fn measure() -> Report {
    let _cluster = Cluster::start("up");
    let lab = Lab::on_new_cluster();

    let rounds: Vec<_> = (0..ROUNDS).map(|index| run_round(&lab, index)).collect();
    let medians = StartTimes {
        waiting: median(rounds.iter().map(|round| round.waiting)),
        bare: median(rounds.iter().map(|round| round.bare)),
        claiming: median(rounds.iter().map(|round| round.claiming)),
        labelled: median(rounds.iter().map(|round| round.labelled)),
    };

    let printed = lab.sh("kubelet --version");
    let version = printed.trim_start_matches("Kubernetes v");
    Report {
        table: Some(table_of(&medians)),
        note: format!("With Kubernetes {version}."),
    }
}

fn table_of(times: &StartTimes) -> Table {
    let cells = |label: &str, seconds: f64| vec![label.to_owned(), format!("{seconds:.1} s")];
    let waiting_target = Target {
        description: "at most 3 s".into(),
        is_met: times.waiting <= 3.0,
    };
    let warm_target = |seconds: f64| Target {
        description: "at most 1 s more".into(),
        is_met: seconds <= times.bare + 1.0,
    };

    let mut table = Table::new(&["Until the pod has started", "Time"]);
    table.add_row(
        cells("From publishing, for a pod that waits", times.waiting),
        Some(waiting_target),
    );
    table.add_row(
        cells("From `kubectl create`, with no model", times.bare),
        None,
    );
    table.add_row(
        cells("The same on a warm node, with a claim", times.claiming),
        Some(warm_target(times.claiming)),
    );
    table.add_row(
        cells(
            "The same with the label, and so an init container",
            times.labelled,
        ),
        Some(warm_target(times.labelled)),
    );
    table
}

/// Caches a new model, and starts one pod of each kind.
fn run_round(lab: &Lab, index: usize) -> StartTimes {
    let model = format!("m{index}");
    let claim = format!("{model}.h100");

    let waiting = time_waiting_pod(lab, &model, 2 * MIB + index);
    let bare = time_start(lab, Pod::new("bare"));
    let claiming = time_start(lab, Pod::new("claiming").claiming(&claim, "current"));
    let labelled = time_start(lab, Pod::new("labelled").labelled(&model));

    lab.sh("kubectl delete pods --all");
    StartTimes {
        waiting,
        bare,
        claiming,
        labelled,
    }
}

/// Caches a model, and holds back its download until a pod waits for it. Returns the seconds from
/// the publishing of the model until that pod has started.
fn time_waiting_pod(lab: &Lab, model: &str, weight_bytes: usize) -> f64 {
    let hold = lab.sandbox.origin.hold(WEIGHTS, MIB as u64);
    lab.cache(model, weight_bytes, &["h100"]);
    let marker = create_pod(lab, Pod::new("waiting").labelled(model));
    eventually("it waits", || {
        lab.log("waiting", "modelcache-wait")
            .contains("waiting for")
    });

    // Sleep for a random time, so that the model is published at any point of the kubelet's own
    // cycle of one second.
    std::thread::sleep(Duration::from_millis(fastrand::u64(1000..2000)));
    drop(hold);

    let published_at = wait_for_path(&current("node1", "h100", model));
    let started_at = wait_for_path(&marker);
    (started_at - published_at).as_secs_f64()
}

/// Creates a pod on node1, and returns the seconds until it has started.
fn time_start(lab: &Lab, pod: Pod) -> f64 {
    let created_at = Instant::now();
    let marker = create_pod(lab, pod.on("node1"));
    let started_at = wait_for_path(&marker);
    (started_at - created_at).as_secs_f64()
}

/// Creates a pod whose first command creates a marker file, and returns that file's path on the
/// disk of node1. The file shows when the pod started, which the pod's status reports only later.
fn create_pod(lab: &Lab, mut pod: Pod) -> PathBuf {
    pod.0["spec"]["containers"][0]["command"] =
        json!(["sh", "-c", "touch /tmp/started; sleep 600"]);
    create_with_marker(lab, pod)
}

/// Like [`create_pod`], for a pod whose own command creates `/tmp/started`.
pub fn create_with_marker(lab: &Lab, pod: Pod) -> PathBuf {
    let manifest = lab.sandbox.write("pod.json", pod.0.to_string());
    let uid = lab.sh(&format!(
        "kubectl create -f {manifest} -o 'jsonpath={{.metadata.uid}}'"
    ));

    let marker = format!("/var/lib/kubelet/pods/{uid}/volumes/kubernetes.io~empty-dir/tmp/started");
    on_disk("node1", &marker)
}

/// Waits until `path` exists, and returns the time at which it was first seen.
pub fn wait_for_path(path: &Path) -> Instant {
    let started = Instant::now();
    while !path.exists() {
        assert!(
            started.elapsed().as_secs() < 120,
            "{} does not appear",
            path.display()
        );
        std::thread::sleep(Duration::from_millis(5));
    }
    Instant::now()
}
