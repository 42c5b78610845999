# Builds a concordance, and summarises it every few hundred lines.
my (%places, %stems, $report);
while (my $line = <>) {
    for my $word (map { lc } $line =~ /([A-Za-z']+)/g) {
        push @{ $places{$word} }, $.;
        (my $stem = $word) =~ s/(?:ing|ed|es|ly|s)$//;
        $stems{$stem}{$word}++;
    }
    next if $. % 300;
    my @common = sort { @{ $places{$b} } <=> @{ $places{$a} } or $a cmp $b } keys %places;
    $report .= sprintf "%-12s %s\n", ucfirst, join ',', @{ $places{$_} }[ 0 .. 3 ] for @common[ 0 .. 40 ];
}
print length $report, "\n";
