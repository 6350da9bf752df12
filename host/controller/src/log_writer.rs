//! Writes a server's log on a thread of its own, so that nothing waits for whoever reads the log.
//!
//! While the reader is slow, each source has its own queue. The queues take turns, and only the longest loses lines.

use std::{
    collections::{BTreeMap, VecDeque},
    fmt::Write as _,
    io::{self, Write},
    ops::Bound::{Excluded, Unbounded},
    sync::Arc,
    thread,
    time::{Duration, Instant},
};

use itertools::Itertools;
use jiff::Timestamp;
use parking_lot::{Condvar, Mutex};
use serde_json::Value;

const QUEUED_BYTES: usize = 4 << 20;
/// How long dropped lines are counted before the counts are logged.
const COUNTING_TIME: Duration = Duration::from_secs(2);
/// The dropped lines of further sources are counted as [`Source::Other`].
const MOST_COUNTED: usize = 10_000;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum LogFormat {
    Text,
    Json,
}

/// Whose doing a line is.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) enum Source {
    /// The server's own lines.
    Other,
    Namespace(String),
    /// For requests outside any namespace.
    User(String),
}

/// Clones share the queues and the thread. Each call of `write` takes one whole line of the server's own.
#[derive(Clone)]
pub struct LogWriter {
    format: LogFormat,
    shared: Arc<Shared>,
}

#[derive(Default)]
struct Shared {
    backlog: Mutex<Backlog>,
    has_work: Condvar,
    has_finished: Condvar,
}

#[derive(Default)]
struct Backlog {
    /// None is empty.
    queues: BTreeMap<Source, Queue>,
    bytes: usize,
    last_served: Option<Source>,
    dropped: BTreeMap<Source, usize>,
    counts_due: Option<Instant>,
    is_idle: bool,
}

#[derive(Default)]
struct Queue {
    lines: VecDeque<Box<[u8]>>,
    bytes: usize,
}

impl LogWriter {
    /// The thread lasts as long as the process.
    pub fn start(format: LogFormat, out: impl Write + Send + 'static) -> io::Result<Self> {
        let writer = Self { format, shared: Arc::default() };
        let of_thread = writer.clone();
        thread::Builder::new().name("log".to_owned()).spawn(move || of_thread.run(out))?;
        Ok(writer)
    }

    /// Waits until all lines and counts are written, but no longer than `timeout`.
    pub fn finish(&self, timeout: Duration) {
        let mut backlog = self.shared.backlog.lock();
        backlog.counts_due = Some(Instant::now());
        self.wake(&mut backlog);
        self.shared.has_finished.wait_while_for(&mut backlog, |backlog| !backlog.is_idle, timeout);
    }

    /// Logs an event with a fixed list of fields.
    pub(crate) fn log(&self, source: &Source, time: Timestamp, target: &str, fields: &[(&str, Value)]) {
        self.push(source, self.format.line(time, "INFO", target, fields).into_bytes().into());
    }

    pub(crate) fn count_dropped(&self, source: &Source, lines: usize) {
        let mut backlog = self.shared.backlog.lock();
        if backlog.counts_due.is_none() {
            self.wake(&mut backlog);
        }
        backlog.count_dropped(source, lines);
    }

    fn push(&self, source: &Source, line: Box<[u8]>) {
        let mut backlog = self.shared.backlog.lock();
        backlog.push(source, line);
        self.wake(&mut backlog);
    }

    fn wake(&self, backlog: &mut Backlog) {
        backlog.is_idle = false;
        self.shared.has_work.notify_one();
    }

    fn run(&self, mut out: impl Write) {
        let Shared { backlog, has_work, has_finished } = &*self.shared;
        // There is nowhere to report that the log cannot be written.
        let mut write = |line: &[u8]| drop(out.write_all(line));
        loop {
            let mut backlog = backlog.lock();
            if backlog.counts_due.take_if(|due| *due <= Instant::now()).is_some() {
                let dropped = std::mem::take(&mut backlog.dropped);
                drop(backlog);
                dropped.into_iter().for_each(|(source, count)| write(self.line_of_count(source, count).as_bytes()));
            } else if let Some(line) = backlog.pop() {
                drop(backlog);
                write(&line);
            } else if let Some(due) = backlog.counts_due {
                has_work.wait_until(&mut backlog, due);
            } else {
                backlog.is_idle = true;
                has_finished.notify_all();
                has_work.wait(&mut backlog);
            }
        }
    }

    fn line_of_count(&self, source: Source, count: usize) -> String {
        let (namespace, user) = match source {
            Source::Other => Default::default(),
            Source::Namespace(namespace) => (namespace, String::new()),
            Source::User(user) => (String::new(), user),
        };
        let fields = [
            ("event", "dropped".into()),
            ("namespace", namespace.into()),
            ("user", user.into()),
            ("count", count.into()),
        ];
        self.format.line(Timestamp::now(), "WARN", "witgate::log", &fields)
    }
}

impl Write for LogWriter {
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        self.push(&Source::Other, line.into());
        Ok(line.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl Backlog {
    fn push(&mut self, source: &Source, line: Box<[u8]>) {
        let queue = self.queues.entry(source.clone()).or_default();
        queue.bytes += line.len();
        self.bytes += line.len();
        queue.lines.push_back(line);
        while self.bytes > QUEUED_BYTES {
            let Some((longest, _)) = self.queues.iter().max_by_key(|(_, queue)| queue.bytes) else { break };
            let longest = longest.clone();
            self.take(&longest, VecDeque::pop_back);
            self.count_dropped(&longest, 1);
        }
    }

    /// The oldest line of the source whose turn it is.
    fn pop(&mut self) -> Option<Box<[u8]>> {
        let after = self.last_served.as_ref().map_or(Unbounded, Excluded);
        let (source, _) = self.queues.range((after, Unbounded)).next().or(self.queues.first_key_value())?;
        let source = source.clone();
        let line = self.take(&source, VecDeque::pop_front);
        self.last_served = Some(source);
        line
    }

    fn take(
        &mut self,
        source: &Source,
        from_end: impl FnOnce(&mut VecDeque<Box<[u8]>>) -> Option<Box<[u8]>>,
    ) -> Option<Box<[u8]>> {
        let queue = self.queues.get_mut(source)?;
        let line = from_end(&mut queue.lines)?;
        queue.bytes -= line.len();
        self.bytes -= line.len();
        if queue.lines.is_empty() {
            self.queues.remove(source);
        }
        Some(line)
    }

    fn count_dropped(&mut self, source: &Source, lines: usize) {
        let has_room = self.dropped.len() < MOST_COUNTED || self.dropped.contains_key(source);
        *self.dropped.entry(if has_room { source.clone() } else { Source::Other }).or_default() += lines;
        self.counts_due.get_or_insert_with(|| Instant::now() + COUNTING_TIME);
    }
}

impl LogFormat {
    /// Starts like the lines of `tracing`. In both formats a value is JSON, so no text can end it or add a field.
    fn line(self, time: Timestamp, level: &str, target: &str, fields: &[(&str, Value)]) -> String {
        let text = match self {
            Self::Text => {
                let fields = fields.iter().format_with(" ", |(name, value), add| add(&format_args!("{name}={value}")));
                format!("{time:.6} {level:>5} {target}: {fields}")
            }
            Self::Json => {
                let fields =
                    fields.iter().format_with(",", |(name, value), add| add(&format_args!("\"{name}\":{value}")));
                format!(r#"{{"timestamp":"{time:.6}","level":"{level}","target":"{target}",{fields}}}"#)
            }
        };
        let mut line = String::with_capacity(text.len() + 1);
        for character in text.chars() {
            // JSON lets these stand bare, but they end a line, steer a terminal or reorder text.
            if character.is_control() || matches!(character, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}') {
                let _ = write!(line, "\\u{:04x}", u32::from(character));
            } else {
                line.push(character);
            }
        }
        line + "\n"
    }
}

#[cfg(test)]
mod tests {
    use std::io::Read;

    use super::*;

    fn namespace(name: impl ToString) -> Source {
        Source::Namespace(name.to_string())
    }

    #[test]
    fn any_text_stays_one_value_on_one_line() {
        let text = "a\n\r\" id=\"1\u{1b}[2J\u{7f}\u{85}\u{9b}\u{2028}\u{202e}\\";
        let [plain, json] = [LogFormat::Text, LogFormat::Json]
            .map(|format| format.line(Timestamp::UNIX_EPOCH, "INFO", "t", &[("message", text.into())]));
        let value = plain.strip_prefix("1970-01-01T00:00:00.000000Z  INFO t: message=").unwrap();
        assert_eq!(value.parse::<Value>().unwrap(), text);
        assert_eq!(json.parse::<Value>().unwrap()["message"], text);
        for line in [plain, json] {
            assert!(line.strip_suffix('\n').unwrap().bytes().all(|byte| (b' '..=b'~').contains(&byte)), "{line}");
        }
    }

    #[test]
    fn many_flooding_namespaces_displace_no_line_of_a_quiet_one() {
        let mut backlog = Backlog::default();
        for round in 0..100 {
            (0..50).for_each(|number| backlog.push(&namespace(number), vec![b'x'; 4000].into()));
            backlog.push(&namespace("quiet"), vec![round; 400].into());
            assert!(backlog.bytes <= QUEUED_BYTES);
        }
        let dropped: usize = backlog.dropped.values().sum();
        let lines: Vec<_> = std::iter::from_fn(|| backlog.pop()).collect();
        assert!(lines.iter().filter(|line| line.len() == 400).map(|line| line[0]).eq(0..100));
        assert!(lines[..51].iter().any(|line| line.len() == 400), "the queues take turns");
        assert_eq!((lines.len() + dropped, backlog.bytes), (5100, 0));
    }

    #[test]
    fn nothing_waits_for_a_log_that_nobody_reads() {
        let (mut unread, pipe) = io::pipe().unwrap();
        let mut writer = LogWriter::start(LogFormat::Text, pipe).unwrap();
        for _ in 0..2000 {
            writer.write_all(&[b'x'; 4000]).unwrap();
        }
        writer.finish(Duration::from_millis(1));
        let (mut log, mut buffer) = (String::new(), vec![0; 1 << 16]);
        while !log.contains("count=") {
            let read = unread.read(&mut buffer).unwrap();
            log.extend(buffer[..read].iter().filter(|byte| **byte != b'x').copied().map(char::from));
        }
        assert!(log.contains(r#"WARN witgate::log: event="dropped" namespace="" user="" count="#), "{log}");
    }
}
