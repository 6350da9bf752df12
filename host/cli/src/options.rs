//! Flags that several verbs share.

use std::{io::IsTerminal, path::PathBuf};

use anyhow::Context;
use etcetera::BaseStrategy;
use tracing_subscriber::{EnvFilter, prelude::*};
use witgate_evaluate::Evaluator;
use witgate_limits::{Limits, Setting};
use witgate_sandbox::{Config, Sandbox};

/// How guests are run.
#[derive(Clone, clap::Args)]
#[command(next_help_heading = "Sandbox")]
pub(crate) struct SandboxOptions {
    /// Sets a limit, such as call-time=2s or memory=256Mi; may be repeated
    #[arg(long = "limit", value_name = "NAME=VALUE")]
    limits: Vec<Setting>,
    /// Where compiled modules are kept [default: witgate in the user's cache directory]
    #[arg(long, value_name = "DIR", env = "WITGATE_CACHE_DIR")]
    cache_dir: Option<PathBuf>,
}

impl SandboxOptions {
    /// Puts other values in place of the built-in defaults. `--limit` still wins.
    pub(crate) fn with_defaults(self, defaults: impl IntoIterator<Item = Setting>) -> Self {
        Self { limits: defaults.into_iter().chain(self.limits).collect(), ..self }
    }

    pub(crate) fn limits(&self) -> anyhow::Result<Limits> {
        Ok(Limits::with(&self.limits)?)
    }

    pub(crate) fn sandbox(&self) -> anyhow::Result<Sandbox> {
        let users_cache = || Some(etcetera::choose_base_strategy().ok()?.cache_dir().join("witgate"));
        let program = std::env::current_exe().context("cannot find the witgate executable")?;
        Ok(Sandbox::new(Config {
            limits: self.limits()?,
            cache_dir: self.cache_dir.clone().or_else(users_cache),
            compiler: vec![program.into(), "compile-component".into()],
        })?)
    }

    pub(crate) fn evaluator(&self) -> anyhow::Result<Evaluator> {
        Ok(Evaluator::new(self.sandbox()?, witgate_embedded::ENGINES))
    }
}

/// How a server logs, always to standard error.
#[derive(clap::Args)]
#[command(next_help_heading = "Logging")]
pub(crate) struct LogOptions {
    /// A level (error, warn, info, debug), or a filter such as info,witgate_reconcile=debug
    #[arg(long, value_name = "FILTER", env = "WITGATE_LOG", default_value = "info")]
    log_level: String,
    /// The form of each line
    #[arg(long, value_enum, default_value = "text")]
    log_format: LogFormat,
    /// Sends spans to this OpenTelemetry collector, by OTLP over HTTP
    #[arg(long, value_name = "URL", env = "OTEL_EXPORTER_OTLP_ENDPOINT", value_parser = http_url)]
    otlp_endpoint: Option<http::Uri>,
    /// The certificates of a private authority that vouches for that collector
    #[arg(long, value_name = "PEM", requires = "otlp_endpoint")]
    otlp_ca: Option<String>,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum LogFormat {
    Text,
    Json,
}

impl LogOptions {
    pub(crate) fn start(&self) -> anyhow::Result<()> {
        // kube logs each failed request without its cause, and whoever made the request says more.
        let filter = EnvFilter::try_new(format!("kube_client::client::builder=off,{}", self.log_level))
            .context("--log-level")?;
        let logger = tracing_subscriber::fmt::layer().with_writer(std::io::stderr);
        let logger = match self.log_format {
            LogFormat::Text => logger.with_ansi(std::io::stderr().is_terminal()).boxed(),
            LogFormat::Json => logger.json().flatten_event(true).boxed(),
        };
        let exporter = |collector| crate::spans::exporter(collector, self.otlp_ca.as_deref());
        let spans = self.otlp_endpoint.clone().map(exporter).transpose().context("--otlp-endpoint")?;
        tracing_subscriber::registry().with(logger.with_filter(filter)).with(spans).init();
        Ok(())
    }
}

fn http_url(text: &str) -> Result<http::Uri, &'static str> {
    let url = text.parse::<http::Uri>().ok().filter(|url| matches!(url.scheme_str(), Some("http" | "https")));
    url.ok_or("write a URL such as http://collector.monitoring:4318")
}
