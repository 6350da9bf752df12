//! Every limit that witgate enforces, with its default.
//!
//! This is the only place where a limit is defined. The administrator sets any of them by name, as in
//! `--limit call-time=2s`, and every refusal is a [`Breach`] that carries that name.

mod amount;

use std::{fmt, str::FromStr, time::Duration};

use amount::Amount;
pub use amount::Bytes;

/// The reason of a cause in a refusal's `Status`, whose `field` is then the name of a limit.
pub const EXCEEDED: &str = "LimitExceeded";

const fn kib(count: usize) -> Bytes {
    Bytes(count << 10)
}

const fn mib(count: usize) -> Bytes {
    Bytes(count << 20)
}

macro_rules! limits {
    ($(#[doc = $doc:literal] $variant:ident $name:literal $field:ident: $unit:ty = $default:expr;)*) => {
        /// The value of every limit.
        #[derive(Clone, Debug, PartialEq, Eq)]
        pub struct Limits {
            $(#[doc = $doc] pub $field: $unit,)*
        }

        impl Default for Limits {
            fn default() -> Self {
                Self { $($field: $default,)* }
            }
        }

        /// Names one limit.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        pub enum Limit {
            $(#[doc = $doc] $variant,)*
        }

        impl Limit {
            pub const ALL: &[Self] = &[$(Self::$variant,)*];

            /// The name that `--limit` takes.
            pub fn name(self) -> &'static str {
                match self { $(Self::$variant => $name,)* }
            }

            /// What it bounds, in one sentence.
            pub fn about(self) -> &'static str {
                match self { $(Self::$variant => $doc.trim(),)* }
            }
        }

        impl Limits {
            /// A limit's value, as `--limit` takes it.
            pub fn show(&self, limit: Limit) -> String {
                match limit { $(Limit::$variant => self.$field.show(),)* }
            }

            fn set(&mut self, limit: Limit, text: &str) -> Result<(), InvalidSetting> {
                let invalid = |example| InvalidSetting::Value { limit, text: text.to_owned(), example };
                match limit {
                    $(Limit::$variant => self.$field = Amount::parse(text).ok_or_else(|| invalid(<$unit>::EXAMPLE))?,)*
                }
                Ok(())
            }
        }
    };
}

limits! {
    /// CPU time of one policy or template on one input, instantiation and all lookup rounds included.
    CallTime "call-time" call_time: Duration = Duration::from_secs(1);
    /// Wall-clock time of one admission request or render, queueing and lookups included.
    RequestTime "request-time" request_time: Duration = Duration::from_secs(8);
    /// All memories and tables of an uploaded component's instance, or of a tenant's engine instance.
    Memory "memory" memory: Bytes = mib(128);
    /// All memories and tables of one of the cluster's engine instances, `data.inventory` included.
    ClusterEngineMemory "cluster-engine-memory" cluster_engine_memory: Bytes = mib(1024);
    /// Growth of an engine instance through evaluation, after which it is replaced.
    EngineMemoryMark "engine-memory-mark" engine_memory_mark: Bytes = mib(32);
    /// A guest's call stack.
    Stack "stack" stack: Bytes = mib(1);
    /// What one call returns: messages, patch, objects or queries.
    Output "output" output: Bytes = mib(4);
    /// Operations in one patch.
    PatchOperations "patch-operations" patch_operations: usize = 10_000;
    /// What one call logs.
    Log "log" log: Bytes = kib(64);
    /// Times that a guest may ask for lookups before it answers.
    LookupRounds "lookup-rounds" lookup_rounds: usize = 32;
    /// Queries of one policy or template on one input.
    Lookups "lookups" lookups: usize = 256;
    /// All that those queries return.
    LookupSize "lookup-size" lookup_size: Bytes = mib(16);
    /// Objects that a replica keeps for one namespace's lookups. The cluster's own share is four times as large.
    LookupCache "lookup-cache" lookup_cache: Bytes = mib(32);
    /// Keys that one policy claims for one object.
    Claims "claims" claims: usize = 1_000;
    /// Keys that one policy claims for all objects of one namespace.
    NamespaceClaims "namespace-claims" namespace_claims: usize = 20_000;
    /// Objects that a template renders for one subject.
    RenderedObjects "rendered-objects" rendered_objects: usize = 500;
    /// The body of an admission request.
    RequestSize "request-size" request_size: Bytes = mib(8);
    /// One YAML or JSON file, or standard input.
    FileSize "file-size" file_size: Bytes = mib(128);
    /// A component, uncompressed.
    ModuleSize "module-size" module_size: Bytes = mib(64);
    /// Wall-clock time to pull a component from a registry, its signatures included.
    PullTime "pull-time" pull_time: Duration = Duration::from_secs(120);
    /// The source text of a policy or template, libraries included.
    SourceSize "source-size" source_size: Bytes = kib(256);
    /// CPU time to compile a component.
    CompileTime "compile-time" compile_time: Duration = Duration::from_secs(120);
    /// Memory to compile a component.
    CompileMemory "compile-memory" compile_memory: Bytes = mib(1024);
    /// Module chunks stored in one namespace, compressed.
    NamespaceStorage "namespace-storage" namespace_storage: Bytes = mib(64);
    /// Policies in one namespace, and likewise its templates and its modules.
    NamespacePolicies "namespace-policies" namespace_policies: usize = 100;
    /// Objects that the templates of one namespace generate, all together.
    NamespaceObjects "namespace-objects" namespace_objects: usize = 10_000;
    /// The size of those objects, as JSON.
    NamespaceOutput "namespace-output" namespace_output: Bytes = mib(32);
    /// The specs of one namespace's policies as they are held in memory, and likewise its templates and its modules.
    NamespaceSpecs "namespace-specs" namespace_specs: Bytes = mib(4);
    /// The machine code and data of one namespace's loaded modules.
    NamespaceCode "namespace-code" namespace_code: Bytes = mib(256);
    /// Tenants' engine instances kept warm. The least recently used goes first.
    WarmEngines "warm-engines" warm_engines: usize = 128;
    /// Requests of one tenant that wait for their turn. The cluster's own queue is 16 times as long.
    Queue "queue" queue: usize = 256;
}

impl Limits {
    /// The defaults with the given settings applied in order.
    pub fn with<'a>(settings: impl IntoIterator<Item = &'a Setting>) -> Result<Self, InvalidSetting> {
        let mut limits = Self::default();
        for setting in settings {
            limits.set(setting.limit, &setting.value)?;
        }
        Ok(limits)
    }

    /// The error for going past `limit`.
    pub fn breach(&self, limit: Limit) -> Breach {
        Breach { limit, value: self.show(limit) }
    }
}

impl fmt::Display for Limit {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}

/// Something went past a limit.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("exceeded the {limit} limit of {value}")]
pub struct Breach {
    pub limit: Limit,
    value: String,
}

/// One `name=value` pair from the command line.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Setting {
    limit: Limit,
    value: String,
}

impl FromStr for Setting {
    type Err = InvalidSetting;

    fn from_str(text: &str) -> Result<Self, InvalidSetting> {
        let (name, value) = text.split_once('=').ok_or(InvalidSetting::Form)?;
        let known = Limit::ALL.iter().find(|limit| limit.name() == name);
        let limit = *known.ok_or_else(|| InvalidSetting::Name(name.to_owned()))?;
        Limits::default().set(limit, value)?;
        Ok(Self { limit, value: value.to_owned() })
    }
}

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum InvalidSetting {
    #[error("expected NAME=VALUE, such as call-time=2s")]
    Form,
    #[error("there is no limit {0:?}; the limits are {names}", names = names())]
    Name(String),
    #[error("{text:?} is not a value for {limit}; write a positive amount such as {example}")]
    Value { limit: Limit, text: String, example: &'static str },
}

fn names() -> String {
    Limit::ALL.iter().map(|limit| limit.name()).collect::<Vec<_>>().join(", ")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_default_reads_back_as_it_is_shown() {
        let defaults = Limits::default();
        let setting = |limit: &Limit| format!("{limit}={}", defaults.show(*limit)).parse().unwrap();
        let settings: Vec<Setting> = Limit::ALL.iter().map(setting).collect();
        assert_eq!(Limits::with(&settings).unwrap(), defaults);
    }

    #[test]
    fn a_breach_names_the_limit_and_its_setting() {
        let limits = Limits::with(&["call-time=250ms".parse().unwrap(), "memory=1Gi".parse().unwrap()]).unwrap();
        assert_eq!(limits.breach(Limit::CallTime).to_string(), "exceeded the call-time limit of 250ms");
        assert_eq!(limits.memory, Bytes(1 << 30));
    }

    #[test]
    fn bad_settings_say_what_is_wrong() {
        let error = |text: &str| text.parse::<Setting>().unwrap_err().to_string();
        assert!(error("memory").contains("NAME=VALUE"));
        assert!(error("ram=1Gi").contains("the limits are call-time"));
        for text in ["memory=0", "memory=1GB", "memory=99999999999999Gi", "call-time=5", "queue=-1"] {
            assert!(error(text).contains("a positive amount"), "{text}");
        }
    }
}
