//! Reports go to stdout; logs and progress go to stderr, where they take turns.

use std::{
    fmt::Display,
    io::{self, Write},
    sync::LazyLock,
};

use indicatif::MultiProgress;
use serde::Serialize;
use tracing::{Event, Level, Subscriber};
use tracing_subscriber::{
    filter::Targets,
    fmt::{FmtContext, FormatEvent, FormatFields, format::Writer},
    layer::SubscriberExt,
    registry::LookupSpan,
    util::SubscriberInitExt,
};

use crate::args::Output;

pub static BARS: LazyLock<MultiProgress> = LazyLock::new(MultiProgress::new);

/// A reader that has gone, as after `| head`, is no reason to fail.
pub fn print(line: impl Display) {
    let _ = BARS.suspend(|| writeln!(io::stdout(), "{line}"));
}

pub fn note(line: impl Display) {
    let _ = BARS.suspend(|| writeln!(io::stderr(), "{line}"));
}

impl Output {
    pub fn report(self, value: &impl Serialize, as_text: impl FnOnce()) {
        match self {
            Self::Json => print(serde_json::to_string_pretty(value).expect("reports are plain data")),
            Self::Text => as_text(),
        }
    }
}

pub fn table<const N: usize>(header: [&str; N], rows: impl IntoIterator<Item = [String; N]>) {
    let rows: Vec<_> = [header.map(String::from)].into_iter().chain(rows).collect();
    let widths: [usize; N] =
        std::array::from_fn(|at| rows.iter().map(|row| row[at].chars().count()).max().unwrap_or(0));
    for row in &rows {
        let cells: Vec<_> = row.iter().zip(widths).map(|(cell, width)| format!("{cell:width$}")).collect();
        print(cells.join("  ").trim_end());
    }
}

/// Servers get timestamps. A command that someone watches gets `warning: …`.
pub fn start_logging(level: Level, format: Output, is_server: bool) {
    // Libraries stay quiet: their debug lines may show a signed URL.
    let ours = Targets::new().with_target("modelcache", level);
    let lines = tracing_subscriber::fmt::layer().with_writer(|| Stderr).with_target(false);
    let registry = tracing_subscriber::registry().with(ours);
    match (format, is_server) {
        (Output::Json, _) => {
            registry.with(lines.json().flatten_event(true).with_current_span(false).with_span_list(false)).init()
        }
        (Output::Text, true) => registry.with(lines).init(),
        (Output::Text, false) => registry.with(lines.event_format(Plain)).init(),
    }
}

struct Stderr;

impl Write for Stderr {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let _ = BARS.suspend(|| io::stderr().write_all(bytes));
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

struct Plain;

impl<S: Subscriber + for<'a> LookupSpan<'a>, N: for<'a> FormatFields<'a> + 'static> FormatEvent<S, N> for Plain {
    fn format_event(
        &self,
        context: &FmtContext<'_, S, N>,
        mut line: Writer<'_>,
        event: &Event<'_>,
    ) -> std::fmt::Result {
        match *event.metadata().level() {
            Level::ERROR => line.write_str("error: ")?,
            Level::WARN => line.write_str("warning: ")?,
            _ => {}
        }
        context.format_fields(line.by_ref(), event)?;
        writeln!(line)
    }
}
