//! Prints reports to stdout and notes to stderr. Progress bars are hidden while a line is written,
//! so that the line and the bars do not overwrite each other.

use std::{
    fmt::Display,
    io::{self, Write},
    sync::LazyLock,
};

use indicatif::MultiProgress;
use serde::Serialize;

use crate::args::Output;

/// All of this process's progress bars. They are drawn on stderr.
pub static BARS: LazyLock<MultiProgress> = LazyLock::new(MultiProgress::new);

/// Writes a line to stdout. Errors are ignored, since a closed pipe, as after `| head`, is not a
/// failure of the command.
pub fn print(line: impl Display) {
    let _ = BARS.suspend(|| writeln!(io::stdout(), "{line}"));
}

/// Writes a line to stderr, whatever the log level is.
pub fn note(line: impl Display) {
    let _ = BARS.suspend(|| writeln!(io::stderr(), "{line}"));
}

pub fn print_json(value: &impl Serialize) {
    print(serde_json::to_string_pretty(value).expect("reports are plain data"));
}

impl Output {
    /// Prints `value` if the format is JSON, and calls `print_text` otherwise.
    pub fn report(self, value: &impl Serialize, print_text: impl FnOnce()) {
        match self {
            Self::Json => print_json(value),
            Self::Text => print_text(),
        }
    }
}

/// Prints a table in which each column is as wide as its widest cell.
pub fn table<const N: usize>(header: [&str; N], rows: impl IntoIterator<Item = [String; N]>) {
    let mut lines = vec![header.map(String::from)];
    lines.extend(rows);

    let mut widths = [0_usize; N];
    for line in &lines {
        for (column, cell) in line.iter().enumerate() {
            widths[column] = widths[column].max(cell.chars().count());
        }
    }

    for line in &lines {
        let cells: Vec<_> = line
            .iter()
            .zip(widths)
            .map(|(cell, width)| format!("{cell:width$}"))
            .collect();
        print(cells.join("  ").trim_end());
    }
}
