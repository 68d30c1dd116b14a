//! Shows a download's progress, its rate and the time left. On a terminal this is a progress bar.
//! Elsewhere it is a plain line every few seconds.

use std::{
    collections::VecDeque,
    time::{Duration, Instant},
};

use indicatif::{HumanDuration, ProgressBar, ProgressStyle};
use modelcache_manifest::human;

use crate::console::{self, BARS};

const FIRST_LINE_DELAY: Duration = Duration::from_secs(1);
const LINE_INTERVAL: Duration = Duration::from_secs(5);
/// The rate is the average over this period.
const RATE_WINDOW: Duration = Duration::from_secs(5);

/// The progress display of one download. Dropping it removes its bar.
pub struct Meter {
    label: String,
    bar: Option<ProgressBar>,
    next_line_at: Instant,
    /// The samples within [`RATE_WINDOW`], oldest first.
    samples: VecDeque<Sample>,
}

struct Sample {
    at: Instant,
    transferred: u64,
}

impl Meter {
    pub fn new(label: &str) -> Self {
        Self {
            label: label.into(),
            bar: None,
            next_line_at: Instant::now() + FIRST_LINE_DELAY,
            samples: VecDeque::new(),
        }
    }

    /// Shows that `done` of `total` bytes are complete. A `total` of zero means that the size is
    /// unknown. The rate comes from `transferred`, which may leave out bytes that were already on
    /// the disk.
    pub fn show(&mut self, done: u64, total: u64, transferred: u64) {
        if done == 0 && total == 0 {
            return;
        }
        let now = Instant::now();
        let bytes_per_second = self.measure_rate(now, transferred);
        let text = describe(done, total, bytes_per_second);

        if !BARS.is_hidden() {
            let bar = self.bar.get_or_insert_with(|| add_bar(&self.label, total));
            bar.set_length(total);
            bar.set_position(done);
            bar.set_message(text);
        } else if now >= self.next_line_at && tracing::enabled!(tracing::Level::INFO) {
            console::note(format!("{}: {text}", self.label));
            self.next_line_at = now + LINE_INTERVAL;
        }
    }

    /// Records a sample, and returns the recent rate in bytes a second.
    fn measure_rate(&mut self, now: Instant, transferred: u64) -> f64 {
        self.samples.retain(|sample| now - sample.at < RATE_WINDOW);
        self.samples.push_back(Sample {
            at: now,
            transferred,
        });

        let oldest = &self.samples[0];
        let bytes = transferred.saturating_sub(oldest.transferred);
        let seconds = (now - oldest.at).as_secs_f64().max(0.001);
        bytes as f64 / seconds
    }
}

impl Drop for Meter {
    fn drop(&mut self) {
        if let Some(bar) = &self.bar {
            bar.finish_and_clear();
            BARS.remove(bar);
        }
    }
}

fn add_bar(label: &str, total: u64) -> ProgressBar {
    let style =
        ProgressStyle::with_template("{prefix} {wide_bar} {msg}").expect("a valid template");
    let bar = ProgressBar::new(total)
        .with_style(style)
        .with_prefix(label.to_owned());
    BARS.add(bar)
}

fn describe(done: u64, total: u64, bytes_per_second: f64) -> String {
    let rate = format!("{}/s", human(bytes_per_second as u64));
    if total == 0 {
        return format!("{}, {rate}", human(done));
    }

    let progress = format!("{} of {}, {rate}", human(done), human(total));
    let seconds_left = total.saturating_sub(done) as f64 / bytes_per_second;
    match Duration::try_from_secs_f64(seconds_left) {
        Ok(time_left) => format!("{progress}, {:#} left", HumanDuration(time_left)),
        // There is no estimate while the rate is zero.
        Err(_) => progress,
    }
}
