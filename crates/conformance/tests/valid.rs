use anfora_conformance::cases;

#[test]
fn every_case_is_a_valid_program() {
    for case in cases() {
        assert_eq!(case.program.verify(), Ok(()), "{}", case.name);
    }
}
