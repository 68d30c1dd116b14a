//! The parts `hub` and `hub-memory`: the Hub endpoint, beside nginx and Olah.

use std::{fs, time::Instant};

use crate::{
    download::{ModelFile, REPO, push_model, python_package_version, warm_up_memory},
    far::{far_origin, overlapping_files},
    harness::*,
    median, memory_mib,
    report::{Report, Table, Target, Times},
};

const WARM_MIB: u64 = 2048;
const COLD_MIB: u64 = 1024;
const CROWDED_MIB: u64 = 256;
const ROUNDS: usize = 5;
const MAX_MEMORY_GROWTH: f64 = 1.25;

/// It has one file, and states the commit that `hf` asks for.
const NGINX_CONFIG: &str = "
daemon off; master_process off; pid nginx.pid; error_log stderr notice;
events {}
http {
    access_log off; sendfile on;
    client_body_temp_path .; proxy_temp_path .; fastcgi_temp_path .; uwsgi_temp_path .; scgi_temp_path .;
    server {
        listen 127.0.0.1:8080;
        root .;
        add_header X-Repo-Commit 0123456789012345678901234567890123456789;
        location ~ /resolve/ { try_files /weights =404; }
    }
}";

pub fn measure() -> Report {
    let mut table = Table::comparison("Work");
    measure_warm(&mut table);
    measure_cold(&mut table);
    let note = format!(
        "With Olah {} and huggingface_hub {}.",
        python_package_version("olah-python", "olah"),
        python_package_version("transformers-python", "huggingface_hub"),
    );
    Report {
        table: Some(table),
        note,
    }
}

pub fn measure_memory() -> Report {
    let mut table = Table::comparison("Work");
    let [few, many] = [16, 256].map(peak_with_clients);
    add_growth(
        &mut table,
        "256 clients of one cold file",
        "16 clients",
        many,
        few,
    );
    let [few, many] = [2000, 20_000].map(peak_with_files);
    add_growth(
        &mut table,
        "20,000 cold files of 4 KiB",
        "2,000 files",
        many,
        few,
    );
    Report {
        table: Some(table),
        note: "Each figure is of a new daemon.".into(),
    }
}

fn add_growth(table: &mut Table, work: &str, others: &str, with_many: f64, with_few: f64) {
    let growth = with_many / with_few;
    let cells = vec![
        work.into(),
        format!("peak memory, against {others}"),
        format!("{with_many:.0} MiB"),
        format!("{with_few:.0} MiB"),
        format!("{growth:.2}"),
    ];
    let target = Target {
        description: format!("at most {MAX_MEMORY_GROWTH}"),
        is_met: growth <= MAX_MEMORY_GROWTH,
    };
    table.add_row(cells, Some(target));
}

fn publish(sandbox: &Sandbox, mebibytes: u64) -> ModelFile {
    let mut files = overlapping_files(1, mebibytes, sandbox.path("noise").as_ref());
    push_model(&sandbox.origin, &files);
    files.remove(0)
}

/// Returns Olah's process and URL. It has its default settings.
fn start_olah(sandbox: &Sandbox) -> (Process, &'static str) {
    let hub = sandbox.origin.endpoint().replace("http://", "");
    let line = format!(
        "-m olah.server --host 127.0.0.1 --port 8090 --hf-scheme http --hf-netloc {hub} \
         --hf-lfs-netloc {hub} --mirror-netloc 127.0.0.1:8090 --mirror-lfs-netloc 127.0.0.1:8090"
    );
    let olah = sandbox.spawn_program("olah-python", &Vec::from_iter(line.split_whitespace()));
    eventually("Olah listens", || {
        std::net::TcpStream::connect("127.0.0.1:8090").is_ok()
    });
    (olah, "http://127.0.0.1:8090")
}

/// The time of `hf download` into an empty folder. The bytes are checked afterwards.
fn seconds_of_hf(sandbox: &Sandbox, url: &str, file: &ModelFile) -> f64 {
    warm_up_memory(sandbox.path("warm").as_ref(), file.content.size());
    let cache = sandbox.path("client");
    let variables = [
        ("HF_ENDPOINT", url),
        ("HF_HUB_CACHE", &cache),
        ("HF_HUB_DISABLE_XET", "1"),
    ];
    let args = ["download", "--quiet", REPO, &file.name];

    let started = Instant::now();
    let ran = sandbox.spawn_with(&variables, "hf", &args).finish();
    let seconds = started.elapsed().as_secs_f64();
    assert!(file.content.is_in(&ran.folder()));
    fs::remove_dir_all(cache).unwrap();
    seconds
}

/// curl discards the bytes, so that the time is the server's.
fn seconds_of_curl(sandbox: &Sandbox, url: &str, file: &ModelFile) -> f64 {
    let url = format!("{url}/{REPO}/resolve/main/{}", file.name);
    let format = "%{size_download} %{time_total}";
    let args = ["-fsSL", "-o", "/dev/null", "-w", format, &url];
    let ran = sandbox.spawn_program("curl", &args).finish().succeeds();
    let (bytes, seconds) = ran.stdout.split_once(' ').unwrap();
    assert_eq!(bytes, file.content.size().to_string());
    seconds.parse().unwrap()
}

fn measure_warm(table: &mut Table) {
    let sandbox = Sandbox::new();
    let file = publish(&sandbox, WARM_MIB);
    let endpoint = sandbox.endpoint(&["--hub-limit", "4Gi"]);
    let (_olah, olah_url) = start_olah(&sandbox);
    for url in [&*endpoint.url, olah_url] {
        seconds_of_hf(&sandbox, url, &file);
    }

    let blob = sandbox.cache().join("blobs").join(file.content.sha256());
    std::os::unix::fs::symlink(blob, sandbox.path("weights")).unwrap();
    sandbox.write("nginx.conf", NGINX_CONFIG);
    let args = ["-p", &sandbox.path(""), "-e", "stderr", "-c", "nginx.conf"];
    let mut nginx = sandbox.spawn_program("nginx", &args);
    nginx.logged("getrlimit");

    let sent = sandbox.origin.bytes_sent();
    let urls = [&*endpoint.url, "http://127.0.0.1:8080", olah_url];
    type Client = fn(&Sandbox, &str, &ModelFile) -> f64;
    let clients: [(_, Client); 2] = [("curl", seconds_of_curl), ("`hf`", seconds_of_hf)];
    for (name, seconds_of) in clients {
        let round = |_| urls.map(|url| seconds_of(&sandbox, url, &file));
        let rounds = Vec::from_iter((0..ROUNDS).map(round));
        let [ours, nginx, olah] =
            [0, 1, 2].map(|server| median(rounds.iter().map(|it| it[server])));

        let work = format!("A warm file of 2 GiB, with {name}");
        table.add_time_ratio(&work, "nginx", Times { ours, other: nginx }, 1.2);
        table.add_speed_ratio(&work, "Olah", Times { ours, other: olah }, 3.0);
    }
    assert_eq!(sandbox.origin.bytes_sent(), sent, "a server was not warm");
}

fn measure_cold(table: &mut Table) {
    let sandbox = Sandbox::with(far_origin());
    let file = publish(&sandbox, COLD_MIB);
    let endpoint = sandbox.endpoint(&["--hub-limit", "4Gi"]);
    let ours = seconds_of_hf(&sandbox, &endpoint.url, &file);
    let other = seconds_of_hf(&sandbox, &sandbox.origin.endpoint(), &file);
    let work = "A cold file of 1 GiB from the far origin, with `hf`";
    table.add_speed_ratio(work, "going there directly", Times { ours, other }, 5.0);
}

/// Requests every URL of curl's pattern, and returns the daemon's peak memory in MiB.
fn peak_after(sandbox: &Sandbox, pattern: &str, at_once: usize, bytes: u64) -> f64 {
    let control_plane = sandbox.control_plane();
    let endpoint = sandbox.endpoint_in(&control_plane, "n", &["--hub-limit", "4Gi"]);
    sandbox.shell(&format!(
        "curl -f --no-progress-meter --fail-early --parallel --parallel-immediate --parallel-max {at_once} \
         '{}{pattern}' >/dev/null",
        endpoint.url
    ));
    eventually("every byte has been counted", || {
        endpoint.server.metric("modelcache_hub_sent_bytes_total") == bytes
    });
    memory_mib(&endpoint.server.process, "VmHWM")
}

fn peak_with_clients(count: usize) -> f64 {
    let sandbox = Sandbox::new();
    let file = publish(&sandbox, CROWDED_MIB);
    let pattern = format!("/{REPO}/resolve/main/{}?client=[1-{count}]", file.name);
    peak_after(
        &sandbox,
        &pattern,
        count,
        count as u64 * file.content.size(),
    )
}

/// The files are in repositories of 1,000 each.
fn peak_with_files(count: usize) -> f64 {
    const IN_REPOSITORY: usize = 1000;
    const BYTES: usize = 4096;
    let sandbox = Sandbox::new();
    let repositories = count / IN_REPOSITORY;
    for repository in 1..=repositories {
        let file = |number: usize| {
            let seed = repository * IN_REPOSITORY + number;
            (number.to_string(), Content::noise(seed as u64, BYTES))
        };
        let files = Vec::from_iter((1..=IN_REPOSITORY).map(file));
        let entries = Vec::from_iter(files.iter().map(|(name, bytes)| (name.as_str(), bytes)));
        let name = format!("o/m{repository}");
        sandbox.origin.push(&name, "main", &entries);
    }
    let pattern = format!("/o/m[1-{repositories}]/resolve/main/[1-{IN_REPOSITORY}]");
    peak_after(&sandbox, &pattern, 16, (count * BYTES) as u64)
}
