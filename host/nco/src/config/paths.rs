//! The syntax of `excludedPaths`: a JSON Pointer written with dots, here with brackets too.

use witgate_api::model::{FieldPath, Segment};

/// The paths that `text` may mean. A bare number is an index in a list and a key in a map, so it gives both. Text that
/// is no path gives none, since the operator ignores it.
pub(super) fn parse(text: &str) -> Vec<FieldPath> {
    let mut paths: Vec<_> = [true, false].into_iter().filter_map(|indexes| read(text, indexes)).collect();
    paths.dedup();
    paths
}

fn read(text: &str, numbers_index: bool) -> Option<FieldPath> {
    let (mut rest, mut segments) = (text.strip_prefix('$').unwrap_or(text), Vec::new());
    while !rest.is_empty() {
        let segment;
        (segment, rest) = match rest.strip_prefix(['.', '/']) {
            Some(after) => {
                let (key, after) = after.split_at(after.find(['.', '/', '[']).unwrap_or(after.len()));
                match key.parse() {
                    _ if key.is_empty() || key == "*" => return None,
                    Ok(index) if numbers_index => (Segment::Index(index), after),
                    _ => (Segment::Key(key.replace("~1", "/").replace("~0", "~")), after),
                }
            }
            None => match rest.strip_prefix("['") {
                Some(after) => after.split_once("']").map(|(key, after)| (Segment::Key(key.to_owned()), after))?,
                None => Segment::bracketed(rest.strip_prefix('[')?)?,
            },
        };
        segments.push(segment);
    }
    (!segments.is_empty()).then_some(FieldPath(segments))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn dots_brackets_and_escapes_have_their_evident_meaning() {
        let shown = |text| parse(text).iter().map(ToString::to_string).collect::<Vec<_>>().join(" ");
        for (text, expected) in [
            ("$.spec.rbac.policy", "spec.rbac.policy"),
            (".a.0.b", "a[0].b a.0.b"),
            (".a[12].b", "a[12].b"),
            (".a[0]", "a[0]"),
            (".a[*].b[name=c]", "a[*].b[name=c]"),
            (".data.a~1b~0", r#"data["a/b~"]"#),
            (".data['ca.crt']", r#"data["ca.crt"]"#),
            ("/spec/size", "spec.size"),
        ] {
            assert_eq!(shown(text), expected, "{text}");
        }
        for text in ["", "$", ".", "spec.size", ".a..b", ".a.*.b", ".a[", ".a[?(@.b)]", ".a['b"] {
            assert_eq!(shown(text), "", "{text}");
        }
    }
}
