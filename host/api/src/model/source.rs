use std::{path::PathBuf, sync::Arc};

use serde::{Deserialize, Serialize};

use super::{Artifact, Rule};

/// Where a guest's code is.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Source {
    /// An uploaded module of the same owner.
    Module(String),
    /// A module that ships in the binary.
    Library(String),
    Oci(Arc<Artifact>),
    /// A component beside the manifest. It exists only offline.
    File(PathBuf),
    Inline(Arc<Program>),
    /// No code at all.
    Rule(Arc<Rule>),
}

impl Source {
    pub fn library(&self) -> Option<&str> {
        if let Self::Library(name) = self { Some(name) } else { None }
    }
}

/// Text for one of the engines. The host never parses it.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Program {
    pub language: Language,
    /// The engine's name for a variant of the language, or empty.
    pub dialect: String,
    /// The entry file, then its libraries.
    pub files: Vec<SourceFile>,
}

impl Program {
    /// A program of one file, named as the field that holds it.
    pub fn single(language: Language, field: &str, text: &str) -> Self {
        let files = vec![SourceFile { name: field.to_owned(), text: text.to_owned() }];
        Self { language, dialect: String::new(), files }
    }

    /// Rego with its libraries, named as the fields `rego` and `libs` below `field`.
    pub fn rego(field: &str, text: &str, libraries: &[String]) -> Self {
        let mut program = Self::single(Language::Rego, &format!("{field}.rego"), text);
        let library = |(index, text)| SourceFile { name: format!("{field}.libs[{index}]"), text };
        program.files.extend(libraries.iter().cloned().enumerate().map(library));
        program
    }

    /// The field and the text of what an engine's diagnostic names: a file, or in CEL one expression.
    pub fn part(&self, name: &str) -> (String, Option<String>) {
        let named = self.files.iter().find(|file| file.name == name);
        match self.files.first() {
            Some(file) if named.is_none() && self.language == Language::Cel && !name.is_empty() => {
                let pointer = format!("/{}", name.replace(['[', '.'], "/").replace(']', ""));
                let source = serde_json::from_str::<serde_json::Value>(&file.text).unwrap_or_default();
                let text = source.pointer(&pointer).and_then(|text| text.as_str()).map(str::to_owned);
                // Gatekeeper's key is singular.
                let conditions = if self.dialect.is_empty() { "matchConditions" } else { "matchCondition" };
                (format!("{}.{}", file.name, name.replace("matchConditions", conditions)), text)
            }
            _ => (name.to_owned(), named.map(|file| file.text.clone())),
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct SourceFile {
    pub name: String,
    pub text: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Language {
    Rego,
    Cel,
    Jinja,
    GoTemplate,
}

impl Language {
    /// The name of the engine that runs it.
    pub fn engine(self) -> &'static str {
        match self {
            Self::Rego => "rego",
            Self::Cel => "cel",
            Self::Jinja => "jinja",
            Self::GoTemplate => "gotemplate",
        }
    }
}
