//! The log of `controller` and `serve`.

use std::{io::IsTerminal, time::Duration};

use anyhow::Context;
use tracing_subscriber::{EnvFilter, prelude::*};
use witgate_controller::{LogFormat, LogWriter};

use crate::output::Output;

/// How long the end of the process waits for the log's reader.
const LAST_LINES_TIME: Duration = Duration::from_secs(2);

/// How a server logs, always to standard error.
#[derive(clap::Args)]
#[command(next_help_heading = "Logging")]
pub(crate) struct LogOptions {
    /// The log level (error, warn, info, debug), or a filter such as info,witgate_reconcile=debug
    #[arg(long, value_name = "FILTER", env = "WITGATE_LOG", default_value = "info")]
    log_level: String,
    /// The format of log lines
    #[arg(long, default_value = "text", value_parser = Output::among(["text", "json"]))]
    log_format: Output,
    /// Do not log a line for each denial, warning, waiver and failure. The log level does not affect these lines
    #[arg(long)]
    no_decision_log: bool,
    /// Send traces to this OpenTelemetry collector, with OTLP over HTTP
    #[arg(long, value_name = "URL", env = "OTEL_EXPORTER_OTLP_ENDPOINT", value_parser = http_url)]
    otlp_endpoint: Option<http::Uri>,
    /// The certificates of the private CA that signed the collector's certificate
    #[arg(long, value_name = "PEM", requires = "otlp_endpoint")]
    otlp_ca: Option<String>,
}

/// Writes the lines that still wait when it is dropped.
pub(crate) struct Log {
    writer: LogWriter,
    has_decisions: bool,
}

impl Log {
    pub(crate) fn for_decisions(&self) -> Option<LogWriter> {
        self.has_decisions.then(|| self.writer.clone())
    }
}

impl Drop for Log {
    fn drop(&mut self) {
        self.writer.finish(LAST_LINES_TIME);
    }
}

impl LogOptions {
    pub(crate) fn start(&self) -> anyhow::Result<Log> {
        // kube logs each failed request without its cause, and whoever made the request says more.
        let filter = EnvFilter::try_new(format!("kube_client::client::builder=off,{}", self.log_level))
            .context("--log-level")?;
        let format = if self.log_format == Output::Json { LogFormat::Json } else { LogFormat::Text };
        let writer = LogWriter::start(format, std::io::stderr()).context("cannot start the log's thread")?;
        let log = Log { writer: writer.clone(), has_decisions: !self.no_decision_log };
        let logger = tracing_subscriber::fmt::layer().with_writer(move || writer.clone());
        let logger = match format {
            LogFormat::Json => logger.json().flatten_event(true).boxed(),
            LogFormat::Text => logger.with_ansi(std::io::stderr().is_terminal()).boxed(),
        };
        let exporter = |collector| crate::spans::exporter(collector, self.otlp_ca.as_deref());
        let spans = self.otlp_endpoint.clone().map(exporter).transpose().context("--otlp-endpoint")?;
        tracing_subscriber::registry().with(logger.with_filter(filter)).with(spans).init();
        Ok(log)
    }
}

fn http_url(text: &str) -> Result<http::Uri, &'static str> {
    let url = text.parse::<http::Uri>().ok().filter(|url| matches!(url.scheme_str(), Some("http" | "https")));
    url.ok_or("write a URL such as http://collector.monitoring:4318")
}
