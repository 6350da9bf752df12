//! Bars on standard error, for work that turns out to be long.

use std::{
    io::{self, IsTerminal},
    sync::{
        Arc, LazyLock,
        mpsc::{self, RecvTimeoutError},
    },
    thread::{self, JoinHandle},
    time::Duration,
};

use indicatif::{MultiProgress, ProgressBar, ProgressDrawTarget, ProgressStyle};

/// Quicker work shows nothing.
const DELAY: Duration = Duration::from_millis(300);
const TICK: Duration = Duration::from_millis(100);

pub(super) static BARS: LazyLock<MultiProgress> = LazyLock::new(MultiProgress::new);

/// A bar, or without a total a spinner. It shows only on a terminal, and is erased when its last clone is dropped.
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
            .with_message(super::printable(label));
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
