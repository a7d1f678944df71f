"""What the built-in documents, charts and screenshots are about. The places and figures are made up."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Topic:
    title: str
    measure: str
    items: tuple[str, ...]
    sentences: tuple[str, ...]


TOPICS = {
    "calibration": (
        Topic(
            "City Library",
            "loans",
            ("Novels", "Atlases", "Comics", "Cookbooks", "Poetry"),
            (
                "The library will stay open until nine on weekdays during the winter.",
                "Members may borrow up to twelve books for three weeks at a time.",
                "A quiet reading room has opened on the second floor, next to the archive.",
                "Children can join a story hour every Saturday morning.",
                "Late fees were dropped last year, and more books came back than ever before.",
            ),
        ),
        Topic(
            "Harbour Bakery",
            "daily sales",
            ("Rye bread", "Bagels", "Croissants", "Muffins", "Apple pie"),
            (
                "Our dough rests overnight, which gives the bread its sour taste.",
                "The ovens are lit at four so that the first loaves are ready by six.",
                "Flour has become more expensive because of a dry summer.",
                "Whatever is left in the evening goes to a local food bank.",
                "Please tell our staff if you are allergic to nuts, eggs or milk.",
            ),
        ),
        Topic(
            "Solar Energy",
            "units installed",
            ("Panels", "Batteries", "Inverters", "Cables", "Meters"),
            (
                "A solar panel turns about a fifth of the light that reaches it into electricity.",
                "Output peaks around noon and falls sharply when clouds pass.",
                "Batteries store the surplus so that a house can use it after dark.",
                "Dust and fallen leaves should be washed off twice a year.",
                "Most owners recover the cost of the system within ten years.",
            ),
        ),
        Topic(
            "Valley Clinic",
            "appointments",
            ("Check-ups", "Vaccines", "X-rays", "Blood tests", "Eye exams"),
            (
                "Patients should arrive ten minutes early and bring a list of their medicines.",
                "Regular walking lowers blood pressure and improves sleep.",
                "Test results are usually ready within two working days.",
                "Call the emergency number at once if you feel pain in your chest.",
                "Waiting times have halved since online booking was introduced.",
            ),
        ),
        Topic(
            "Cloud Service",
            "support tickets",
            ("Storage", "Backups", "Databases", "Email", "Domains"),
            (
                "The outage began when a certificate expired on one of the main servers.",
                "Engineers restored the service after 47 minutes, and no data was lost.",
                "Passwords must be at least twelve characters long.",
                "Version 3.2 loads pages faster and fixes an error in the search box.",
                "Backups are made every night and kept in two separate buildings.",
            ),
        ),
        Topic(
            "Natural History",
            "visitors",
            ("Fossils", "Minerals", "Insects", "Birds", "Whales"),
            (
                "The skeleton in the main hall is about seventy million years old.",
                "Many birds fly thousands of kilometres each autumn to find food.",
                "Crystals grow slowly as hot water cools deep underground.",
                "Bees tell each other where flowers are by dancing in the hive.",
                "Guided tours leave from the entrance every hour and are free of charge.",
            ),
        ),
    ),
    "verification": (
        Topic(
            "Coastal Railway",
            "tickets sold",
            ("Singles", "Returns", "Day passes", "Sleepers", "Bicycles"),
            (
                "Trains to the coast leave from platform four every half hour.",
                "The old bridge will be closed for repairs until the end of May.",
                "Tickets cost less if they are bought a week in advance.",
                "Passengers with heavy luggage can ask for help at the front desk.",
                "Nine out of ten trains arrived on time last month.",
            ),
        ),
        Topic(
            "Garden Centre",
            "plants sold",
            ("Roses", "Tomatoes", "Tulips", "Ferns", "Herbs"),
            (
                "Tomatoes need at least six hours of sun and plenty of water.",
                "Bulbs should be planted in autumn, before the ground freezes.",
                "Compost made from kitchen scraps keeps the soil moist and rich.",
                "Prune roses in early spring to encourage new flowers.",
                "Ladybirds are welcome guests because they eat harmful insects.",
            ),
        ),
        Topic(
            "Music School",
            "lessons",
            ("Piano", "Violin", "Guitar", "Drums", "Singing"),
            (
                "Twenty minutes of practice a day is better than two hours once a week.",
                "Beginners can rent an instrument for their first term.",
                "The orchestra rehearses on Thursday evenings in the large hall.",
                "Reading music becomes easier when you clap the rhythm first.",
                "Families are invited to the summer concert in the park.",
            ),
        ),
    ),
    "tuning": (
        Topic(
            "Mountain Hostel",
            "bookings",
            ("Bunk beds", "Cabins", "Tents", "Breakfasts", "Maps"),
            (
                "The path to the summit takes about five hours in good weather.",
                "Storms can arrive quickly, so always carry a warm jacket.",
                "Guests are asked to leave their boots in the drying room.",
                "Supplies are brought up by cable car twice a week.",
                "The lake below the hut stays frozen until late April.",
            ),
        ),
        Topic(
            "Bicycle Workshop",
            "repairs",
            ("Tyres", "Chains", "Brakes", "Lights", "Saddles"),
            (
                "A clean and oiled chain lasts twice as long as a dirty one.",
                "Check the pressure of your tyres before every long ride.",
                "Worn brake pads are the most common fault that we find.",
                "Most repairs are finished on the day that you bring the bicycle in.",
                "Our evening class teaches you how to mend a puncture.",
            ),
        ),
    ),
}
