//! Measures modelcache against other tools, and writes the figures into docs/performance.md. Start
//! it with `tests/bench/run`.
//!
//! The benchmark has several parts, which run one after another. When a part ends, its figures are
//! printed with their targets, and written into the page without them. A missed target does not
//! change the exit status. A failed check, such as one for wrong bytes, is a panic.

#[allow(dead_code, reason = "the tests use the rest")]
#[path = "../e2e/cluster/compiling.rs"]
mod compiling;
mod costs;
mod daemon;
mod download;
mod fake_cluster;
mod fake_objects;
mod far;
mod fleet;
mod growth;
#[allow(dead_code, unused_imports, reason = "the tests use the rest")]
#[path = "../e2e/harness/mod.rs"]
mod harness;
mod hindered;
mod hub;
mod kernels;
#[allow(dead_code, reason = "the tests use the rest")]
#[path = "../e2e/cluster/lab.rs"]
mod lab;
mod large;
mod network;
mod nodes;
#[allow(dead_code, reason = "the tests use the rest")]
#[path = "../e2e/cluster/pod.rs"]
mod pod;
mod pods;
mod pull;
mod report;
mod scale;
mod signatures;
mod simulated;
mod transport;
mod uploads;

use std::{fs, process::Command};

use report::{Destination, Report};

const PAGE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../docs/performance.md");

/// A part of the benchmark, which can be run alone.
struct Part {
    /// The name on the command line, and in the page's markers.
    name: &'static str,
    measure: fn() -> Report,
}

impl Part {
    const fn new(name: &'static str, measure: fn() -> Report) -> Self {
        Self { name, measure }
    }
}

const PARTS: &[Part] = &[
    Part::new("far", far::measure),
    Part::new("fleet", fleet::measure),
    Part::new("hindered", hindered::measure),
    Part::new("costs", costs::measure),
    Part::new("pull", pull::measure),
    Part::new("minio", pull::measure_from_minio),
    Part::new("checksums", pull::measure_checksums),
    Part::new("shapes", pull::measure_other_shapes),
    Part::new("daemon", daemon::measure),
    Part::new("growth", growth::measure),
    Part::new("transport", transport::measure),
    Part::new("pods", pods::measure),
    Part::new("kernels", kernels::measure_first_call),
    Part::new("kernel-starts", kernels::measure_starts),
    Part::new("hub", hub::measure),
    Part::new("hub-memory", hub::measure_memory),
    Part::new("uploads", uploads::measure),
    Part::new("adapters", uploads::measure_adapters),
    Part::new("signatures", signatures::measure),
    Part::new("scale", scale::measure),
    Part::new("large", large::measure),
];

fn main() {
    for part in selected_parts() {
        let report = (part.measure)();
        let machine = describe_machine();
        println!("{}", report.render(Destination::Stdout, &machine));
        update_page(part.name, &report.render(Destination::Page, &machine));
    }
}

/// Returns the parts that the arguments name, or all parts if they name none.
fn selected_parts() -> Vec<&'static Part> {
    // Flags are ignored, because `cargo bench` passes `--bench`.
    let requested: Vec<String> = std::env::args()
        .skip(1)
        .filter(|arg| !arg.starts_with('-'))
        .collect();

    let names: Vec<&str> = PARTS.iter().map(|part| part.name).collect();
    for name in &requested {
        assert!(names.contains(&name.as_str()), "the parts are {names:?}");
    }

    PARTS
        .iter()
        .filter(|part| requested.is_empty() || requested.iter().any(|name| name == part.name))
        .collect()
}

/// Replaces the text between the markers `<!-- NAME -->` and `<!-- /NAME -->` in the page.
fn update_page(part_name: &str, markdown: &str) {
    let start_marker = format!("<!-- {part_name} -->\n");
    let end_marker = format!("<!-- /{part_name} -->");

    let page = fs::read_to_string(PAGE).unwrap();
    let (before, _) = page.split_once(&start_marker).unwrap();
    let (_, after) = page.split_once(&end_marker).unwrap();

    let updated = format!("{before}{start_marker}{markdown}{end_marker}{after}");
    fs::write(PAGE, updated).unwrap();
}

/// Returns the number of cores and the processor's name, such as "2 cores (AMD EPYC)".
fn describe_machine() -> String {
    let cpuinfo = fs::read_to_string("/proc/cpuinfo").unwrap();
    let processor = cpuinfo
        .lines()
        .find_map(|line| line.strip_prefix("model name")?.split_once(": "))
        .map_or("unknown", |(_, name)| name);
    let cores = std::thread::available_parallelism().unwrap();
    format!("{cores} cores ({processor})")
}

/// Returns the median. It also prints the samples to stderr, so that their spread can be seen.
fn median(samples: impl IntoIterator<Item = f64>) -> f64 {
    let mut samples: Vec<_> = samples.into_iter().collect();
    samples.sort_by(f64::total_cmp);
    eprintln!("  {samples:.2?}");
    samples[samples.len() / 2]
}

/// Runs a program, and returns the first word of its output that looks like a version number.
fn version(program: &str, args: &[&str]) -> String {
    let output = Command::new(program).args(args).output().unwrap();
    let printed = String::from_utf8(output.stdout).unwrap();
    printed
        .split(|c: char| c.is_whitespace() || c == '=')
        .map(|word| word.trim_start_matches('v'))
        .find(|word| word.starts_with(|c: char| c.is_ascii_digit()))
        .unwrap_or("?")
        .into()
}

/// Reads a process's memory use. `field` names a line of `/proc/<pid>/status`, such as `VmRSS`.
fn memory_mib(process: &harness::Process, field: &str) -> f64 {
    let status = fs::read_to_string(format!("/proc/{}/status", process.id())).unwrap();
    let line = status.lines().find(|line| line.starts_with(field)).unwrap();
    let kib: f64 = line.split_whitespace().nth(1).unwrap().parse().unwrap();
    kib / 1024.0
}
