//! Formats log lines. Each line gets the fields of the spans around it, such as its model and file.

use std::{
    fmt,
    io::{self, Write},
};

use serde_json::{Map, Value};
use tracing::{Event, Level, Subscriber};
use tracing_subscriber::{
    filter::Targets,
    fmt::{
        FmtContext, FormatEvent, FormatFields, FormattedFields,
        format::{self, Format, JsonFields, Writer},
    },
    layer::SubscriberExt,
    registry::LookupSpan,
    util::SubscriberInitExt,
};

use crate::{args::Output, console::BARS};

/// A server's lines get timestamps. Those of a command that someone watches get `warning: …`.
pub fn start(level: Level, format: Output, is_server: bool) {
    // Libraries log nothing, since their debug lines may show a signed URL.
    let registry =
        tracing_subscriber::registry().with(Targets::new().with_target("modelcache", level));
    let lines = tracing_subscriber::fmt::layer()
        .with_writer(|| Stderr)
        .with_target(false);
    match format {
        Output::Json => registry
            .with(lines.json().event_format(FlatJson::new()))
            .init(),
        Output::Text if is_server => registry.with(lines).init(),
        Output::Text => {
            let plain = Plain {
                shows_spans: level >= Level::DEBUG,
            };
            registry.with(lines.event_format(plain)).init();
        }
    }
}

/// Writes to stderr, between the redraws of progress bars.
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

/// The formatted fields of each span around the current event, the innermost first.
fn span_fields<S, N>(context: &FmtContext<'_, S, N>) -> Vec<String>
where
    S: Subscriber + for<'a> LookupSpan<'a>,
    N: for<'a> FormatFields<'a> + 'static,
{
    let spans = context.event_scope().into_iter().flatten();
    spans
        .filter_map(|span| {
            Some(
                span.extensions()
                    .get::<FormattedFields<N>>()?
                    .fields
                    .clone(),
            )
        })
        .collect()
}

/// One JSON object a line. A span's fields stand at the top level, beside the event's own.
struct FlatJson(Format<format::Json>);

impl FlatJson {
    fn new() -> Self {
        let json = Format::default()
            .json()
            .with_target(false)
            .flatten_event(true);
        Self(json.with_current_span(false).with_span_list(false))
    }
}

impl<S: Subscriber + for<'a> LookupSpan<'a>> FormatEvent<S, JsonFields> for FlatJson {
    fn format_event(
        &self,
        context: &FmtContext<'_, S, JsonFields>,
        mut line: Writer<'_>,
        event: &Event<'_>,
    ) -> fmt::Result {
        let parse =
            |json: &str| serde_json::from_str::<Map<String, Value>>(json).map_err(|_| fmt::Error);
        let mut own = String::new();
        self.0.format_event(context, Writer::new(&mut own), event)?;

        let mut object = parse(&own)?;
        for fields in span_fields(context) {
            for (name, value) in parse(&fields)? {
                object.entry(name).or_insert(value);
            }
        }
        writeln!(line, "{}", Value::Object(object))
    }
}

struct Plain {
    /// A command is about one model, so its spans matter only for debugging.
    shows_spans: bool,
}

impl<S, N> FormatEvent<S, N> for Plain
where
    S: Subscriber + for<'a> LookupSpan<'a>,
    N: for<'a> FormatFields<'a> + 'static,
{
    fn format_event(
        &self,
        context: &FmtContext<'_, S, N>,
        mut line: Writer<'_>,
        event: &Event<'_>,
    ) -> fmt::Result {
        match *event.metadata().level() {
            Level::ERROR => line.write_str("error: ")?,
            Level::WARN => line.write_str("warning: ")?,
            _ => {}
        }
        context.format_fields(line.by_ref(), event)?;
        if self.shows_spans {
            for fields in span_fields(context).iter().rev() {
                write!(line, " {fields}")?;
            }
        }
        writeln!(line)
    }
}
