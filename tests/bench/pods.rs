//! How soon pods start, on the tests' cluster.

use std::{
    path::Path,
    process::Command,
    time::{Duration, Instant},
};

use crate::{harness::*, lab::*, median, pod::Pod, verdict};

const ROUNDS: usize = 7;

/// Stops the cluster when it is dropped.
pub struct Cluster;

impl Cluster {
    pub fn start(how: &str) -> Self {
        assert!(Command::new(SCRIPT).arg(how).status().unwrap().success());
        Self
    }
}

impl Drop for Cluster {
    fn drop(&mut self) {
        let _ = Command::new(SCRIPT).arg("down").status();
    }
}

/// Looks at the node's disk, since a pod's status comes late.
fn appearance(path: &Path) -> Instant {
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

/// Gives the file that its container makes first.
fn launch(lab: &Lab, mut pod: Pod) -> std::path::PathBuf {
    pod.0["spec"]["containers"][0]["command"] =
        json!(["sh", "-c", "touch /tmp/started; sleep 600"]);
    let file = lab.sandbox.write("pod.json", pod.0.to_string());
    let uid = lab.sh(&format!(
        "kubectl create -f {file} -o 'jsonpath={{.metadata.uid}}'"
    ));
    on_disk(
        "node1",
        &format!("/var/lib/kubelet/pods/{uid}/volumes/kubernetes.io~empty-dir/tmp/started"),
    )
}

fn round(lab: &Lab, index: usize) -> [f64; 4] {
    let name = format!("m{index}");
    let hold = lab.sandbox.origin.hold(WEIGHTS, MIB as u64);
    lab.cache(&name, 2 * MIB + index, &["h100"]);
    let started = launch(lab, Pod::new("waiting").labelled(&name));
    eventually("it waits", || {
        lab.log("waiting", "modelcache-wait")
            .contains("waiting for")
    });
    // At any point of the kubelet's own cycle of one second.
    std::thread::sleep(Duration::from_millis(fastrand::u64(1000..2000)));
    drop(hold);
    let published = appearance(&current("node1", "h100", &name));
    let waited = (appearance(&started) - published).as_secs_f64();

    let pods = [
        Pod::new("bare"),
        Pod::new("claiming").claiming(&format!("{name}.h100"), "current"),
        Pod::new("labelled").labelled(&name),
    ];
    let [bare, claiming, labelled] = pods.map(|pod| {
        let asked = Instant::now();
        (appearance(&launch(lab, pod.on("node1"))) - asked).as_secs_f64()
    });
    lab.sh("kubectl delete pods --all");
    [waited, bare, claiming, labelled]
}

pub fn measure() -> String {
    let _cluster = Cluster::start("up");
    let lab = turn();
    let rounds: Vec<_> = (0..ROUNDS).map(|index| round(&lab, index)).collect();
    let [waited, bare, claiming, labelled] =
        std::array::from_fn(|kind| median(rounds.iter().map(|round| round[kind])));
    format!(
        "| Until the pod has started | Time | Target | |\n|---|---|---|---|\n\
         | From publishing, for a pod that waits | {waited:.1} s | at most 3 s | {} |\n\
         | From `kubectl create`, with no model | {bare:.1} s | | |\n\
         | The same on a warm node, with a claim | {claiming:.1} s | at most 1 s more | {} |\n\
         | The same with the label, and so an init container | {labelled:.1} s | at most 1 s more | {} |\n\n\
         With Kubernetes {}.",
        verdict(waited <= 3.0),
        verdict(claiming <= bare + 1.0),
        verdict(labelled <= bare + 1.0),
        lab.sh("kubelet --version")
            .trim_start_matches("Kubernetes v")
    )
}
