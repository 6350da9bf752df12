//! What the crate `gotmpl` must be given to read a template as Go does.

use crate::regex::{self, Captures};

/// The parser takes `{{- /* … */}}` to trim the text after it too. An empty comment behind it keeps that text whole.
pub fn end_trimming_at_comments(text: String) -> Result<String, String> {
    const COMMENT_OR_ACTION: &str =
        r#"(?s)\{\{(?:(-\s)?\s*/\*.*?\*/\s*(-)?|(?:"(?:[^"\\]|\\.)*"|`[^`]*`|'(?:[^'\\]|\\.)*'|.)*?)\}\}"#;
    if !text.contains("*/}}") {
        return Ok(text);
    }
    let guard = |action: &Captures| {
        let trims_only_before = action.get(1).is_some() && action.get(2).is_none();
        format!("{}{}", &action[0], if trims_only_before { "{{/**/}}" } else { "" })
    };
    Ok(regex::compile(COMMENT_OR_ACTION)?.replace_all(&text, guard).into_owned())
}
