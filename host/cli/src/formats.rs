//! The formats of other projects that this binary serves.

use std::sync::{Arc, LazyLock};

use clap::Parser;
use serde_json::Value;
use witgate_api::format::{Format, Formats};
use witgate_controller::{format::ClusterFormat, installation::arguments, templating::TemplateKinds};

/// A format's flags start with the name of its field.
macro_rules! formats {
    ($($name:ident: $format:ty,)*) => {
        #[derive(Clone, Parser)]
        #[command(about = None, long_about = None)]
        pub(crate) struct FormatOptions {
            $(#[command(flatten)] pub(crate) $name: $format,)*
        }

        impl FormatOptions {
            const PREFIXES: &[&str] = &[$(concat!("--", stringify!($name), "-"),)*];

            pub(crate) fn all(&self) -> Vec<Arc<dyn ClusterFormat>> {
                vec![$(Arc::new(self.$name.clone()),)*]
            }
        }
    };
}

formats! {
    gatekeeper: witgate_gatekeeper::Gatekeeper,
    nco: witgate_nco::Nco,
}

/// For what does not depend on any flag.
pub(crate) static FORMATS: LazyLock<Formats> = LazyLock::new(|| FormatOptions::default().formats());

impl Default for FormatOptions {
    fn default() -> Self {
        Self::parse_from(["witgate"])
    }
}

impl FormatOptions {
    /// Those that witgate's Deployment has. Without one, they are the defaults.
    pub(crate) fn installed(deployment: Option<&Value>) -> anyhow::Result<Self> {
        let is_of_format = |flag: &&str| Self::PREFIXES.iter().any(|prefix| flag.starts_with(prefix));
        let flags = deployment.into_iter().flat_map(arguments).filter(is_of_format);
        Self::try_parse_from(["witgate"].into_iter().chain(flags)).map_err(|error| {
            anyhow::anyhow!("cannot read the controller's flags: {}; use its version of witgate", error.kind())
        })
    }

    pub(crate) fn formats(&self) -> Formats {
        Formats::new(self.all().into_iter().map(|format| format as Arc<dyn Format>).collect())
    }

    pub(crate) fn template_kinds(&self) -> TemplateKinds {
        TemplateKinds::new(&self.all())
    }
}

#[cfg(test)]
mod fuzz;
#[cfg(test)]
mod tests;
