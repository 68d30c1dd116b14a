//! Measures modelcache beside its peers, and writes the figures into docs/performance.md. Start it with
//! `tests/bench/run`.

mod daemon;
mod fleet;
#[allow(dead_code, unused_imports, reason = "the tests use the rest")]
#[path = "../e2e/harness/mod.rs"]
mod harness;
#[allow(dead_code, reason = "the tests use the rest")]
#[path = "../e2e/cluster/lab.rs"]
mod lab;
#[allow(dead_code, reason = "the tests use the rest")]
#[path = "../e2e/cluster/pod.rs"]
mod pod;
mod pods;
mod pull;
mod scale;
mod simulated;
mod table;
mod transport;

use std::{fs, process::Command};

const PAGE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../docs/performance.md");

type Part = (&'static str, fn() -> String);
const PARTS: &[Part] = &[
    ("pull", pull::measure),
    ("minio", pull::measure_from_minio),
    ("checksums", pull::measure_checksums),
    ("shapes", pull::measure_other_shapes),
    ("daemon", daemon::measure),
    ("fleet", fleet::measure),
    ("transport", transport::measure),
    ("pods", pods::measure),
    ("scale", scale::measure),
];

fn median(samples: impl IntoIterator<Item = f64>) -> f64 {
    let mut samples: Vec<_> = samples.into_iter().collect();
    samples.sort_by(f64::total_cmp);
    eprintln!("  {samples:.2?}");
    samples[samples.len() / 2]
}

fn verdict(is_met: bool) -> &'static str {
    if is_met { "met" } else { "**missed**" }
}

fn version(program: &str, args: &[&str]) -> String {
    let printed =
        String::from_utf8(Command::new(program).args(args).output().unwrap().stdout).unwrap();
    let mut words = printed
        .split(|c: char| c.is_whitespace() || c == '=')
        .map(|word| word.trim_start_matches('v'));
    words
        .find(|word| word.starts_with(|c: char| c.is_ascii_digit()))
        .unwrap_or("?")
        .into()
}

/// `field` is a line of /proc/<pid>/status.
fn memory_mib(process: &harness::Process, field: &str) -> f64 {
    let status = fs::read_to_string(format!("/proc/{}/status", process.id())).unwrap();
    let line = status.lines().find(|line| line.starts_with(field)).unwrap();
    line.split_whitespace()
        .nth(1)
        .unwrap()
        .parse::<f64>()
        .unwrap()
        / 1024.0
}

fn machine() -> String {
    let cpuinfo = fs::read_to_string("/proc/cpuinfo").unwrap();
    let model = cpuinfo
        .lines()
        .find_map(|line| line.strip_prefix("model name")?.split_once(": "));
    format!(
        "{} cores ({})",
        std::thread::available_parallelism().unwrap(),
        model.map_or("unknown", |it| it.1)
    )
}

fn main() {
    let asked: Vec<_> = std::env::args()
        .skip(1)
        .filter(|arg| !arg.starts_with('-'))
        .collect();
    let names: Vec<_> = PARTS.iter().map(|(name, _)| *name).collect();
    assert!(
        asked.iter().all(|name| names.contains(&name.as_str())),
        "the parts are {names:?}"
    );
    for (name, measure) in PARTS
        .iter()
        .filter(|(name, _)| asked.is_empty() || asked.iter().any(|it| it == name))
    {
        let measured = format!("{} Measured on {}.\n", measure(), machine());
        println!("{measured}");
        let page = fs::read_to_string(PAGE).unwrap();
        let start = format!("<!-- {name} -->\n");
        let end = format!("<!-- /{name} -->");
        let before = page.split_once(&start).unwrap().0;
        let after = page.split_once(&end).unwrap().1;
        fs::write(PAGE, [before, &start, &measured, &end, after].concat()).unwrap();
    }
}
