//! Reading, comparing and printing quantities.

use witgate_sdk::{Quantity, prelude::*};

#[test]
fn every_notation_is_read_exactly_and_printed_shortly() -> Result<()> {
    for (text, nanos, printed) in [
        ("0", 0, "0"),
        ("0e2000000000", 0, "0"),
        ("+.5", 500_000_000, "500m"),
        ("2.", 2_000_000_000, "2"),
        ("-1500m", -1_500_000_000, "-1500m"),
        ("12e3", 12_000_000_000_000, "12k"),
        ("1E-3", 1_000_000, "1m"),
        ("1E", 10_i128.pow(27), "1E"),
        ("1.5Gi", (3 << 29) * 1_000_000_000, "1536Mi"),
        ("0.1Ki", 102_400_000_000, "102400m"),
        ("9007199254740993", 9_007_199_254_740_993_000_000_000, "9007199254740993"),
        ("0.1n", 1, "1n"),
        ("-1e-2000000000", -1, "-1n"),
        ("1.00000000000000000000000000000000000000000000000001", 1_000_000_001, "1000000001n"),
        ("100Ei", i128::from(i64::MAX) * 1_000_000_000, "9223372036854775807"),
    ] {
        let quantity: Quantity = text.parse()?;
        assert_eq!((quantity.nanos(), quantity.to_string().as_str()), (nanos, printed), "{text}");
    }
    Ok(())
}

#[test]
fn huge_amounts_stay_huge() -> Result<()> {
    let huge: Quantity = "9e2000000000".parse()?;
    assert!(huge > "1000E".parse()? && huge + huge == huge);
    Ok(())
}

#[test]
fn numbers_are_quantities_and_sums_are_exact() -> Result<()> {
    let amounts: Vec<Quantity> = serde_json::from_value(json!([0.1, "200m", 1, 1e-7, null]))?;
    assert_eq!(json!(amounts.into_iter().sum::<Quantity>()), "1300000100n");
    Ok(())
}

#[test]
fn anything_else_is_refused_by_name() {
    for text in ["", ".", "Mi", "1K", "1mi", "1 Gi", "1GB", "1e", "1e1.5", "1.2.3", "--1", "١"] {
        let error = text.parse::<Quantity>().unwrap_err().to_string();
        assert_eq!(error, format!("\"{text}\" is not a quantity such as 500m, 2 or 1Gi"));
    }
}
