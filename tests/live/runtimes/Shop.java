public class Shop {
    static long total(long until) {
        long sum = 0;
        while (System.nanoTime() < until) for (int item = 0; item < 1000000; item++) sum = sum * 31 + item;
        return sum;
    }

    public static void main(String[] arguments) throws Exception {
        System.out.println(total(System.nanoTime() + 100_000_000L));
        while (System.in.read() >= 0) System.out.println(total(System.nanoTime() + 1_000_000_000L));
    }
}
