//! The part `costs`: the processor time of a transfer between peers, and the time for each model.

use std::time::Instant;

use futures::{StreamExt, stream};
use modelcache_proto::v1::control_plane_client::ControlPlaneClient;

use crate::{
    daemon::{assign, channel_to},
    download::{DISK, REPO, push_model, scratch_folder, warm_up_memory},
    far::overlapping_files,
    harness::*,
    median,
    nodes::{SecureFleet, seconds_until_published},
    report::{Report, Table, Target, Times},
    version,
};

const TRANSFER_GIB: u64 = 2;
const ROUNDS: usize = 5;
const TINY_MODELS: usize = 2000;
const ASSIGNMENTS_AT_ONCE: usize = 16;

const NGINX_CONFIG: &str = "
daemon off; master_process off; pid nginx.pid; error_log stderr notice;
events {}
http {
    access_log off; sendfile on;
    client_body_temp_path .; proxy_temp_path .; fastcgi_temp_path .; uwsgi_temp_path .; scgi_temp_path .;
    server {
        listen 127.0.0.1:8443 ssl;
        ssl_protocols TLSv1.3; ssl_certificate cert.pem; ssl_certificate_key key.pem;
        root .;
    }
}";

pub fn measure() -> Report {
    let mut table = Table::comparison("Work");
    let work = "A GiB between peers, with TLS";
    let times = processor_seconds_for_a_gib();
    let target = Target {
        description: "at most 1.3".into(),
        is_met: times.ours / times.other <= 1.3,
    };
    let ratio = format!("{:.2}", times.ours / times.other);
    table.add_times(
        work,
        "processor time, against nginx and curl",
        times,
        ratio,
        target,
    );

    for (disk, folder) in [("the disk", DISK), ("tmpfs", "/dev/shm")] {
        let rate = tiny_models_a_second(folder);
        let cells = vec![
            format!("2,000 tiny models, on {disk}"),
            "models a second".into(),
            format!("{rate:.0}"),
        ];
        let target = Target {
            description: "at least 100".into(),
            is_met: rate >= 100.0,
        };
        table.add_row(cells, Some(target));
    }
    Report {
        table: Some(table),
        note: format!("With curl {}.", version("curl", &["-V"])),
    }
}

/// The user and system time of a process and its ended children.
fn processor_seconds(pid: u32) -> f64 {
    let stat = std::fs::read_to_string(format!("/proc/{pid}/stat")).unwrap();
    let (_, fields) = stat.rsplit_once(") ").unwrap();
    let ticks = fields.split(' ').skip(11).take(4);
    ticks
        .map(|ticks| ticks.parse::<f64>().unwrap())
        .sum::<f64>()
        / 100.0
}

fn processor_seconds_for_a_gib() -> Times {
    let scratch = scratch_folder();
    let files = overlapping_files(1, TRANSFER_GIB << 10, &scratch.path().join("noise"));
    let sandbox = Sandbox::new();
    push_model(&sandbox.origin, &files);
    let fleet = SecureFleet::on_loopback(&sandbox);
    let warm = fleet.daemon("warm", None);
    fleet.assign(REPO, &["w", "n"]);
    seconds_until_published(&sandbox, &["warm".into()], "default/m", &files);

    sandbox.write("nginx.conf", NGINX_CONFIG);
    let prefix = sandbox.path("");
    let mut nginx = sandbox.spawn_program(
        "nginx",
        &["-p", &prefix, "-e", "stderr", "-c", "nginx.conf"],
    );
    nginx.logged("getrlimit");
    let url = format!(
        "https://127.0.0.1:8443/warm/models/default/m/current/{}",
        files[0].name
    );

    let mut ours = Vec::new();
    let mut other = Vec::new();
    for round in 0..ROUNDS {
        warm_up_memory(&scratch.path().join("warm"), TRANSFER_GIB << 30);
        let before = processor_seconds(warm.process.id());
        let node = format!("new{round}");
        let new = fleet.daemon(&node, None);
        seconds_until_published(&sandbox, std::slice::from_ref(&node), "default/m", &files);
        let sender = processor_seconds(warm.process.id()) - before;
        ours.push(sender + processor_seconds(new.process.id()));
        drop(new);
        std::fs::remove_dir_all(sandbox.path(&node)).unwrap();

        warm_up_memory(&scratch.path().join("warm"), TRANSFER_GIB << 30);
        let before = processor_seconds(nginx.id());
        let curl = ["-f", "%U %S", "curl", "-fsk", "-o", "copy", &url];
        let timed = sandbox
            .spawn_program("time", &curl)
            .finish()
            .succeeds()
            .stderr;
        let receiver: f64 = timed
            .split_whitespace()
            .map(|seconds| seconds.parse::<f64>().unwrap())
            .sum();
        other.push(processor_seconds(nginx.id()) - before + receiver);
        assert!(files[0].content.is_in(sandbox.path("copy").as_ref()));
        std::fs::remove_file(sandbox.path("copy")).unwrap();
    }
    Times {
        ours: median(ours) / TRANSFER_GIB as f64,
        other: median(other) / TRANSFER_GIB as f64,
    }
}

/// The time runs from the first assignment until one daemon has them all.
#[tokio::main(flavor = "current_thread")]
async fn tiny_models_a_second(folder: &str) -> f64 {
    let sandbox = Sandbox::new();
    for index in 0..TINY_MODELS {
        let adapter = Content::noise(index as u64, 4096);
        sandbox
            .origin
            .push(&format!("o/m{index}"), "main", &[("adapter.bin", &adapter)]);
    }
    let data = tempfile::tempdir_in(folder).unwrap();
    let path = |name| data.path().join(name).display().to_string();
    let control_plane = sandbox.server(&["controlplane", "--state-dir", &path("state")]);
    let url = format!("http://{}", control_plane.address);
    let mut daemon = sandbox.server(&[
        "daemon",
        "--control-plane",
        &url,
        "--group",
        "g",
        "--cache-dir",
        &path("cache"),
    ]);
    daemon.process.logged("connected to");
    let admin = ControlPlaneClient::new(channel_to(&control_plane));

    let started = Instant::now();
    let assign_one = async |index| assign(&mut admin.clone(), format!("m{index}")).await;
    stream::iter(0..TINY_MODELS)
        .for_each_concurrent(ASSIGNMENTS_AT_ONCE, assign_one)
        .await;
    eventually("all are ready", || {
        daemon.metric(r#"modelcache_copies{state="Ready"}"#) == TINY_MODELS as u64
    });
    TINY_MODELS as f64 / started.elapsed().as_secs_f64()
}
