//! What people see: messages, colour and progress.
//!
//! Colour needs a terminal and no `NO_COLOR`. Text from a guest, a file or a cluster goes through [`plain`] or
//! [`printable`], so that the only escape sequences are witgate's own.

use std::{
    fmt::Display,
    io::{self, IsTerminal, Write},
    sync::{
        Arc, LazyLock,
        mpsc::{self, RecvTimeoutError},
    },
    thread::{self, JoinHandle},
    time::Duration,
};

use anstream::{AutoStream, ColorChoice};
use anstyle::AnsiColor;
use indicatif::{MultiProgress, ProgressBar, ProgressDrawTarget, ProgressStyle};
use itertools::Itertools;

/// Quicker work shows no progress.
const DELAY: Duration = Duration::from_millis(300);
const TICK: Duration = Duration::from_millis(100);

static BARS: LazyLock<MultiProgress> = LazyLock::new(MultiProgress::new);

#[derive(Clone, Copy)]
pub(crate) struct Tone(AnsiColor);

impl Tone {
    pub(crate) const ERROR: Self = Self(AnsiColor::Red);
    pub(crate) const WARNING: Self = Self(AnsiColor::Yellow);
    pub(crate) const SUCCESS: Self = Self(AnsiColor::Green);
    const MARGIN: Self = Self(AnsiColor::Blue);

    fn paint(self, text: impl Display) -> String {
        let style = self.0.on_default().bold();
        format!("{style}{text}{style:#}")
    }
}

/// Whether standard output is for a person who wants colour.
pub(crate) fn has_colour() -> bool {
    static HAS_COLOUR: LazyLock<bool> = LazyLock::new(|| AutoStream::choice(&io::stdout()) != ColorChoice::Never);
    *HAS_COLOUR
}

/// Colours `text` if standard output has colour.
pub(crate) fn paint(tone: Tone, text: impl Display) -> String {
    if has_colour() { tone.paint(text) } else { text.to_string() }
}

pub(crate) fn error(message: impl Display) {
    write_labelled(Tone::ERROR, "error:", &message);
}

pub(crate) fn warn(message: impl Display) {
    write_labelled(Tone::WARNING, "warning:", &message);
}

/// Lines for standard error, with no label.
pub(crate) fn note(message: impl Display) {
    write_to_stderr(&plain(&message.to_string()));
}

fn write_labelled(tone: Tone, label: &str, message: &dyn Display) {
    write_to_stderr(&format!("{} {}", tone.paint(label), with_carets(tone, &message.to_string())));
}

fn write_to_stderr(text: &str) {
    // There is nowhere to report that standard error is closed.
    BARS.suspend(|| drop(writeln!(anstream::stderr(), "{text}")));
}

/// Shows the file position of `fault` and its source line, in colour. The fault's cause must be empty.
pub(crate) fn point_at(tone: Tone, fault: &witgate_manifest::Error) -> String {
    format!(" {} {}", Tone::MARGIN.paint("-->"), with_carets(tone, &fault.to_string().replacen(": \n", "\n", 1)))
}

/// Colours the margins and the carets of the source lines in `text`.
fn with_carets(tone: Tone, text: &str) -> String {
    let paint_line = |line: &str| {
        let Some((number, source)) = line.split_once(" |") else { return line.to_owned() };
        if !number.trim().bytes().all(|byte| byte.is_ascii_digit()) {
            return line.to_owned();
        }
        let source = if number.trim().is_empty() && !source.is_empty() { tone.paint(source) } else { source.into() };
        Tone::MARGIN.paint(format_args!("{number} |")) + &source
    };
    plain(text).split('\n').map(paint_line).join("\n")
}

/// `text` with its lines and tabs, and every other control character escaped.
pub(crate) fn plain(text: &str) -> String {
    escape_controls(text, &['\n', '\t'])
}

/// As [`plain`], but escapes line breaks and tabs too, so that the text cannot imitate another line.
pub(crate) fn printable(text: &str) -> String {
    escape_controls(text, &[])
}

fn escape_controls(text: &str, kept: &[char]) -> String {
    // Unicode's separators of lines and paragraphs, and the controls of direction.
    let rearranges = |character| matches!(character, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}');
    let mut shown = String::with_capacity(text.len());
    for character in text.chars() {
        if (character.is_control() || rearranges(character)) && !kept.contains(&character) {
            shown.extend(character.escape_default());
        } else {
            shown.push(character);
        }
    }
    shown
}

/// A bar on standard error, or without a total a spinner. It shows only on a terminal, and is erased when its last
/// clone is dropped.
#[derive(Clone)]
pub(crate) struct Progress(Option<Arc<Drawing>>);

struct Drawing {
    bar: ProgressBar,
    stop: mpsc::Sender<()>,
    thread: Option<JoinHandle<()>>,
}

impl Progress {
    pub(crate) fn new(label: &str, total: Option<usize>) -> Self {
        Self::with(label, total, "{human_pos}/{human_len}")
    }

    pub(crate) fn of_bytes(label: &str, total: usize) -> Self {
        Self::with(label, Some(total), "{bytes}/{total_bytes}")
    }

    fn with(label: &str, total: Option<usize>, count: &str) -> Self {
        if !io::stderr().is_terminal() {
            return Self(None);
        }
        let template = match total {
            Some(_) => format!("{{msg}} [{{bar:30}}] {count} {{elapsed}}"),
            None => "{msg} {spinner} {elapsed}".to_owned(),
        };
        let style = ProgressStyle::with_template(&template).expect("the templates are fixed");
        let bar = ProgressBar::with_draw_target(total.map(|total| total as u64), ProgressDrawTarget::hidden())
            .with_style(style.progress_chars("=> ").tick_chars("|/-\\ "))
            .with_message(printable(label));
        let (stop, stopped) = mpsc::channel();
        let drawn = bar.clone();
        let thread = thread::Builder::new().spawn(move || draw(drawn, &stopped)).ok();
        Self(Some(Arc::new(Drawing { bar, stop, thread })))
    }

    pub(crate) fn advance(&self, steps: usize) {
        if let Some(drawing) = &self.0 {
            drawing.bar.inc(steps as u64);
        }
    }

    /// Runs `job` as one step.
    pub(crate) async fn step<T>(self, job: impl Future<Output = T>) -> T {
        let result = job.await;
        self.advance(1);
        result
    }
}

fn draw(bar: ProgressBar, stopped: &mpsc::Receiver<()>) {
    let is_running_after = |time| stopped.recv_timeout(time) == Err(RecvTimeoutError::Timeout);
    if is_running_after(DELAY) {
        let bar = BARS.add(bar);
        bar.tick();
        while is_running_after(TICK) {
            bar.tick();
        }
        bar.finish_and_clear();
        BARS.remove(&bar);
    }
}

impl Drop for Drawing {
    /// Waits until the line is erased, so that what is printed next stays.
    fn drop(&mut self) {
        let _ = self.stop.send(());
        drop(self.thread.take().map(JoinHandle::join));
    }
}
