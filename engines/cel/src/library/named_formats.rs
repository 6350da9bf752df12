//! `format.dns1123Label().validate(name)` and the like. The messages are the API server's.

use cel::{Env, common::types::CelString};
use chrono::NaiveDate;

use super::{Declared, regex::matches_whole, url::is_url};

type Check = fn(&str) -> Vec<String>;

const FORMATS: [(&str, Check); 13] = [
    ("dns1123Label", dns1123_label),
    ("dns1123Subdomain", |text| SUBDOMAIN.check(text)),
    ("dns1035Label", |text| DNS1035_LABEL.check(text)),
    ("qualifiedName", qualified_name),
    ("dns1123LabelPrefix", |text| dns1123_label(&completed(text))),
    ("dns1123SubdomainPrefix", |text| SUBDOMAIN.check(&completed(text))),
    ("dns1035LabelPrefix", |text| DNS1035_LABEL.check(&completed(text))),
    ("labelValue", |text| LABEL_VALUE.check(text)),
    ("uri", |text| unless(is_url(text), "invalid URI for request")),
    ("uuid", |text| unless(matches_whole(UUID, text), "does not match the UUID format")),
    ("byte", |text| unless(matches_whole(BASE64, text), "invalid base64")),
    ("date", |text| unless(is_date(text), "invalid date")),
    ("datetime", |text| unless(is_date_and_time(text), "invalid datetime")),
];

const BASE64: &str = "(?:[A-Za-z0-9+/]{4})*[A-Za-z0-9+/]{2}(?:==|[A-Za-z0-9+/][A-Za-z0-9+/=])";
const UUID: &str = "(?i)[0-9a-f]{8}-?[0-9a-f]{4}-?[0-9a-f]{4}-?[0-9a-f]{4}-?[0-9a-f]{12}";

/// An index into [`FORMATS`].
#[derive(Clone, Debug, PartialEq)]
struct Format(usize);

opaque!(Format, "kubernetes.NamedFormat");

pub(super) fn declare(environment: &mut Env) -> Declared {
    macro_rules! constructors {
        ($($name:literal)*) => {
            overloads! { environment; $(function concat!("format.", $name) => | | named($name).ok_or("no such format")?;)* }
        };
    }
    constructors!(
        "dns1123Label" "dns1123Subdomain" "dns1035Label" "qualifiedName" "dns1123LabelPrefix" "dns1123SubdomainPrefix"
        "dns1035LabelPrefix" "labelValue" "uri" "uuid" "byte" "date" "datetime"
    );
    overloads! { environment;
        function "format.named" => |name: CelString| named(name);
        method "validate" => |format: Format, text: CelString| Some(FORMATS[format.0].1(text)).filter(|faults| !faults.is_empty());
    }
    Ok(())
}

fn named(name: &str) -> Option<Format> {
    FORMATS.iter().position(|(known, _)| *known == name).map(Format)
}

struct Rule {
    longest: usize,
    pattern: &'static str,
    explanation: &'static str,
    examples: &'static [&'static str],
}

const LABEL: Rule = Rule {
    longest: 63,
    pattern: "[a-z0-9]([-a-z0-9]*[a-z0-9])?",
    explanation: "a lowercase RFC 1123 label must consist of lower case alphanumeric characters or '-', and must start \
        and end with an alphanumeric character",
    examples: &["my-name", "123-abc"],
};

const SUBDOMAIN: Rule = Rule {
    longest: 253,
    pattern: r"[a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*",
    explanation: "a lowercase RFC 1123 subdomain must consist of lower case alphanumeric characters, '-' or '.', and \
        must start and end with an alphanumeric character",
    examples: &["example.com"],
};

const DNS1035_LABEL: Rule = Rule {
    longest: 63,
    pattern: "[a-z]([-a-z0-9]*[a-z0-9])?",
    explanation: "a DNS-1035 label must consist of lower case alphanumeric characters or '-', start with an alphabetic \
        character, and end with an alphanumeric character",
    examples: &["my-name", "abc-123"],
};

const NAME_PART: Rule = Rule {
    longest: 63,
    pattern: "([A-Za-z0-9][-A-Za-z0-9_.]*)?[A-Za-z0-9]",
    explanation: "must consist of alphanumeric characters, '-', '_' or '.', and must start and end with an \
        alphanumeric character",
    examples: &["MyName", "my.name", "123-abc"],
};

const LABEL_VALUE: Rule = Rule {
    longest: 63,
    pattern: "(([A-Za-z0-9][-A-Za-z0-9_.]*)?[A-Za-z0-9])?",
    explanation: "a valid label must be an empty string or consist of alphanumeric characters, '-', '_' or '.', and \
        must start and end with an alphanumeric character",
    examples: &["MyValue", "my_value", "12345"],
};

impl Rule {
    fn check(&self, text: &str) -> Vec<String> {
        let mut faults =
            unless(text.len() <= self.longest, &format!("must be no more than {} characters", self.longest));
        faults.extend(unless(matches_whole(self.pattern, text), &self.mismatch()));
        faults
    }

    fn mismatch(&self) -> String {
        let examples = self.examples.iter().map(|example| format!("'{example}', ")).collect::<Vec<_>>().join(" or ");
        format!("{} (e.g. {examples}regex used for validation is '{}')", self.explanation, self.pattern)
    }
}

fn is_date(text: &str) -> bool {
    matches_whole(r"\d{4}-\d\d-\d\d", text) && text.parse::<NaiveDate>().is_ok()
}

/// The API server takes any character before the fraction, and ignores what follows a second `T`.
fn is_date_and_time(text: &str) -> bool {
    const TIME: &str = r"(?:[01]\d|2[0-3]):[0-5]\d:[0-5]\d(?:.\d+)?(?:[zZ]|[-+]\d\d:\d\d)";
    let mut parts = text.split(['t', 'T']);
    parts.next().is_some_and(is_date) && parts.next().is_some_and(|time| matches_whole(TIME, time))
}

fn unless(is_valid: bool, fault: &str) -> Vec<String> {
    if is_valid { Vec::new() } else { vec![fault.to_owned()] }
}

/// A prefix may end in a dash. The API server checks it with its last two bytes replaced by a letter.
fn completed(prefix: &str) -> String {
    match prefix.as_bytes() {
        [start @ .., _, b'-'] => {
            let whole = prefix.floor_char_boundary(start.len());
            // What is left of a longer character is as invalid as these, and as long.
            format!("{}{}a", &prefix[..whole], "?".repeat(start.len() - whole))
        }
        _ => prefix.to_owned(),
    }
}

fn dns1123_label(text: &str) -> Vec<String> {
    let mut faults = LABEL.check(text);
    if let Some(mismatch) = faults.last_mut().filter(|_| text.contains('.') && matches_whole(SUBDOMAIN.pattern, text)) {
        "must not contain dots".clone_into(mismatch);
    }
    faults
}

fn qualified_name(text: &str) -> Vec<String> {
    let part = |which: &str, rule: &Rule, text: &str| {
        let mut faults = unless(!text.is_empty(), "must be non-empty");
        if !text.is_empty() || which != "prefix" {
            faults.extend(rule.check(text));
        }
        faults.iter().map(|fault| format!("{which} part {fault}")).collect::<Vec<_>>()
    };
    match text.split('/').collect::<Vec<_>>()[..] {
        [name] => part("name", &NAME_PART, name),
        [prefix, name] => [part("prefix", &SUBDOMAIN, prefix), part("name", &NAME_PART, name)].concat(),
        _ => {
            let with_prefix = "with an optional DNS subdomain prefix and '/' (e.g. 'example.com/MyName')";
            vec![format!("a qualified name {} {with_prefix}", NAME_PART.mismatch())]
        }
    }
}
