//! The formats of other projects that this binary serves.

use std::sync::{Arc, LazyLock};

use clap::Parser;
use serde_json::Value;
use witgate_api::format::{Format, Formats, Role};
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

/// The formats with their default flags, which is enough to read the table of kinds.
pub(crate) static FORMATS: LazyLock<Formats> = LazyLock::new(|| FormatOptions::default().formats());

impl Default for FormatOptions {
    fn default() -> Self {
        // Building clap's parser is slow, so it runs only once.
        static DEFAULTS: LazyLock<FormatOptions> = LazyLock::new(|| FormatOptions::parse_from(["witgate"]));
        DEFAULTS.clone()
    }
}

impl FormatOptions {
    /// Reads the flags in witgate's Deployment, but only for the formats that have a kind in one of `roles`. So an
    /// unknown flag of another format does no harm.
    pub(crate) fn installed(deployment: Option<&Value>, roles: &[Role]) -> Result<Self, clap::Error> {
        let mut flags = vec!["witgate"];
        for (prefix, format) in Self::PREFIXES.iter().zip(FORMATS.iter()) {
            if format.kinds().iter().any(|kind| roles.contains(&kind.role)) {
                flags.extend(deployment.into_iter().flat_map(arguments).filter(|flag| flag.starts_with(prefix)));
            }
        }
        Self::try_parse_from(flags)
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
