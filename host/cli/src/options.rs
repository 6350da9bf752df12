//! Flags and setup that several verbs share.

use std::path::PathBuf;

use anyhow::{Context, ensure};
use clap::{ArgAction, ValueEnum};
use etcetera::BaseStrategy;
use tokio::signal::unix::{SignalKind, signal};
use witgate_api::model::Repository;
use witgate_evaluate::Evaluator;
use witgate_limits::{Limits, Setting};
use witgate_manifest::Manifest;
use witgate_modules::Images;
use witgate_sandbox::{Config, Sandbox};

use crate::{formats::FormatOptions, offline::ClusterSettings};

/// gator's flags for the engine that runs a ConstraintTemplate.
#[derive(Clone, Copy, clap::Args)]
pub(crate) struct EngineFlags {
    /// If a ConstraintTemplate has both CEL and Rego, run the CEL
    #[arg(long, value_name = "BOOL", default_value_t = true, action = ArgAction::Set)]
    #[arg(num_args = 0..=1, require_equals = true, default_missing_value = "true")]
    enable_k8s_native_validation: bool,
    /// The failure policy for a ConstraintTemplate's CEL, if the template sets none
    #[arg(long, value_name = "POLICY", default_value = "Fail")]
    default_k8s_native_validation_failure_policy: FailurePolicy,
}

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
#[value(rename_all = "verbatim")]
enum FailurePolicy {
    Fail,
    Ignore,
}

impl From<EngineFlags> for FormatOptions {
    fn from(flags: EngineFlags) -> Self {
        let mut options = Self::default();
        options.gatekeeper.no_cel = !flags.enable_k8s_native_validation;
        options.gatekeeper.ignore_cel_errors =
            flags.default_k8s_native_validation_failure_policy == FailurePolicy::Ignore;
        options
    }
}

/// How guests are run.
#[derive(clap::Args)]
#[command(next_help_heading = "Sandbox")]
pub(crate) struct SandboxOptions {
    /// Set a limit, such as call-time=2s or memory=256Mi. May be repeated
    #[arg(long = "limit", value_name = "NAME=VALUE")]
    limits: Vec<Setting>,
    /// The directory for compiled components [default: witgate in the user's cache directory]
    #[arg(long, value_name = "DIR", env = "WITGATE_CACHE_DIR")]
    cache_dir: Option<PathBuf>,
}

impl SandboxOptions {
    pub(crate) fn limits(&self) -> anyhow::Result<Limits> {
        Ok(Limits::with(&self.limits)?)
    }

    pub(crate) fn evaluator(&self) -> anyhow::Result<Evaluator> {
        self.evaluator_with(&[])
    }

    /// Puts a controller's limits in place of the built-in defaults, and skips those that this version does not know.
    /// `--limit` still wins.
    pub(crate) fn evaluator_with(&self, of_controller: &[String]) -> anyhow::Result<Evaluator> {
        Ok(Evaluator::new(self.sandbox_with(of_controller)?, witgate_embedded::ENGINES, witgate_embedded::LIBRARY))
    }

    /// `defaults` are settings as for `--limit`, which wins over them.
    pub(crate) fn sandbox_with(&self, defaults: impl IntoIterator<Item = impl AsRef<str>>) -> anyhow::Result<Sandbox> {
        let users_cache = || Some(etcetera::choose_base_strategy().ok()?.cache_dir().join("witgate"));
        let program = std::env::current_exe().context("cannot find the witgate executable")?;
        let defaults = defaults.into_iter().filter_map(|setting| setting.as_ref().parse().ok());
        Ok(Sandbox::new(Config {
            limits: Limits::with(&defaults.chain(self.limits.clone()).collect::<Vec<Setting>>())?,
            cache_dir: self.cache_dir.clone().or_else(users_cache),
            compiler: vec![program.into(), "compile-component".into()],
        })?)
    }
}

/// Which images guests may look up.
#[derive(Clone, clap::Args)]
pub(crate) struct ImageOptions {
    /// Let policies and templates look up any image below this HOST[/PATH], with your Docker credentials. May be
    /// repeated
    #[arg(long = "registry", value_name = "PREFIX")]
    prefixes: Vec<Repository>,
}

impl ImageOptions {
    /// The images that the Pods and workloads among `objects` name may be looked up too.
    pub(crate) fn images(
        &self,
        objects: &[Manifest],
        settings: &ClusterSettings,
        limits: &Limits,
    ) -> anyhow::Result<Images> {
        let objects = objects.iter().map(|object| object.value.clone()).collect();
        Ok(Images::of_user(self.prefixes.clone(), objects, settings.trusted_roots()?, limits))
    }
}

pub(crate) fn check_namespace_name(name: &str) -> anyhow::Result<()> {
    ensure!(witgate_semantics::names::is_label(name), "{name:?} cannot name a namespace");
    Ok(())
}

/// Starts to catch SIGTERM and SIGINT at once. The future ends when one of them has arrived.
pub(crate) fn shutdown_signal() -> std::io::Result<impl Future<Output = ()>> {
    let mut terminate = signal(SignalKind::terminate())?;
    let mut interrupt = signal(SignalKind::interrupt())?;
    Ok(async move {
        tokio::select! {
            _ = terminate.recv() => {}
            _ = interrupt.recv() => {}
        }
    })
}
